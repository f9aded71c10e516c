"""What a model that embeds or classifies is sent for a body, and what is refused."""

import random

import orjson
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from gateway.api.dialects import DIALECTS
from gateway.api.validation import inputs
from gateway.api.validation.catalog import Catalog
from gateway.settings import GatewaySettings
from gateway.text.codec import Codec, ServedModel
from tidegate.protocol.model import ModelCard, TokenizerFiles
from tidegate.protocol.pooling import Pooling
from tidegate.runtime.errors import ApiError

LIMIT = 24
WORDS = ["a", "b", "c", "tide", "gate", "##s", "query", ":", "user", "document", "system", "7", "8"]
VOCABULARY = {word: id for id, word in enumerate(["[UNK]", "[CLS]", "[SEP]", "[END]", *WORDS])}
FRAMES = {
    "bert": ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
    "roberta": ("[CLS] $A [SEP]", "[CLS] $A [SEP] [SEP] $B [SEP]"),
    "decoder": ("$A", "$A $B:1"),
}
TEMPLATE = (
    "{{ instruction }}{% for m in messages %} {{ m.role }} : {{ m.content }} [SEP]{% endfor %}"
    "{% if add_generation_prompt %} a{% endif %} [END]"
)
EMBEDS = Pooling("embed", 8, normalizes=True)
SCORES = Pooling("classify", 1, labels=["LABEL_0"])
CLASSIFIES = Pooling("classify", 2, labels=["no", "yes"])


def tokenizer_of(frame="bert"):
    tokenizer = Tokenizer(models.WordPiece(VOCABULARY, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(["[UNK]", "[CLS]", "[SEP]", "[END]"])
    single, pair = FRAMES[frame]
    tokenizer.post_processor = processors.TemplateProcessing(
        single, pair, special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    return tokenizer


def server(pooling, frame="bert", template=None, **settings):
    """A function from a path and a body's fields to its request."""
    card = ModelCard("m", "", LIMIT, len(VOCABULARY), "", "", None, [], {}, 1, pooling=pooling)
    templates = {"default": template} if template else {}
    files = TokenizerFiles(tokenizer_of(frame).to_str(), templates, {})
    catalog = Catalog({"f": ServedModel(card, files, Codec(files))}, GatewaySettings(**settings))
    parsers = {dialect.path: dialect.parse for dialect in DIALECTS}
    return lambda path, **fields: parsers[path](orjson.dumps(fields), catalog).request


def refusal(parse, path, **fields):
    with pytest.raises(ApiError) as raised:
        parse(path, **fields)
    assert raised.value.status == 400
    return raised.value


def ids_of(text):
    return tokenizer_of().encode(text, add_special_tokens=False).ids


def some_text(chance):
    words = ["a", "B", "tides", "Gaté", "[SEP]", "[CLS]", "\n", "?", "海", " "]
    return " ".join(chance.choices(words, k=chance.choice([1, 3, 10, 11, 12, 25, 40]))) + " c"


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_texts_and_pairs_get_the_tokenizers_own_ids_and_types(frame, side):
    chance = random.Random(0)
    reference = tokenizer_of(frame)
    parse = server(SCORES, frame)
    for limit in (7, 8, LIMIT - 1, LIMIT):
        reference.enable_truncation(limit, strategy="longest_first", direction=side)
        cutting = {"truncate_prompt_tokens": limit, "truncation_side": side}
        firsts = [some_text(chance) for _ in range(60)]
        seconds = [some_text(chance) for _ in range(59)] + [""]
        alone = parse("/classify", input=firsts, **cutting)
        assert alone.prompts == [each.ids for each in reference.encode_batch(firsts)]
        paired = parse("/v1/score", text_1=firsts, text_2=seconds, **cutting)
        wanted = reference.encode_batch(list(zip(firsts, seconds, strict=True)))
        assert paired.prompts == [each.ids for each in wanted]
        starts = [each.type_ids.index(1) if 1 in each.type_ids else 0 for each in wanted]
        assert [each.second_start for each in paired.pooled] == starts


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_huge_text_is_cut_as_if_it_had_been_read_whole(side):
    text = "b" + " " * 50_000 + "tide gates " * 10_000 + " " * 50_000 + "c"
    reference = tokenizer_of()
    reference.enable_truncation(LIMIT, direction=side)
    request = server(EMBEDS)("/v1/embeddings", input=text, truncate=True, truncation_side=side)
    assert request.prompts == [reference.encode(text).ids]


def test_an_input_that_is_too_long_is_named_with_its_length_and_the_limit():
    fits = "a " * (LIMIT - 2)
    parse = server(EMBEDS)
    assert len(parse("/v1/embeddings", input=fits).prompts[0]) == LIMIT
    error = refusal(parse, "/v1/embeddings", input=["a", fits, fits + "a"])
    assert (error.param, error.code) == ("input[2]", "context_length_exceeded")
    assert f"{LIMIT + 1} tokens > {LIMIT}" in error.message
    huge = refusal(parse, "/v1/embeddings", input="a " * 1_000_000)
    assert f"about 1000002 tokens > {LIMIT}" in huge.message
    pair = refusal(server(SCORES), "/v1/rerank", query="a", documents=["b", fits])
    assert pair.param == "documents[1]"
    assert f"{LIMIT + 2} tokens with its query > {LIMIT}" in pair.message


def test_a_gateway_can_cut_for_clients_that_cannot_ask():
    parse = server(EMBEDS, auto_truncate=True)
    assert len(parse("/v1/embeddings", input="a " * 99).prompts[0]) == LIMIT
    assert refusal(parse, "/v1/embeddings", input="a " * 99, truncate=False).param == "input[0]"


def test_coheres_limit_on_a_document_leaves_the_query_whole():
    documents = ["tides gates " * 50, {"text": "b", "id": 7}]
    request = server(SCORES)("/v2/rerank", query="a b c", documents=documents, max_tokens_per_doc=3)
    wanted = ["[CLS] a b c [SEP] tides gate [SEP]", "[CLS] a b c [SEP] b [SEP]"]
    assert request.prompts == list(map(ids_of, wanted))


def test_the_models_prompts_go_before_a_text_and_may_stay_out_of_the_pooling():
    prompts = {"query": "query: ", "document": "document: b ", "passage": "7 ", "other": "c "}
    parse = server(
        Pooling("embed", 8, prompts=prompts, default_prompt="other", include_prompt=False)
    )
    for fields, text, skip in [
        ({}, "c a", 2),
        ({"prompt_name": "query"}, "query: a", 3),
        ({"input_type": "query"}, "query: a", 3),
        ({"input_type": "search_document"}, "document: b a", 4),
        ({"input_type": "passage"}, "7 a", 2),
    ]:
        request = parse("/v1/embeddings", input="a", **fields)
        assert (request.prompts, request.pooled[0].skip) == ([ids_of(f"[CLS] {text} [SEP]")], skip)
    assert "'passage'" in refusal(parse, "/v1/embeddings", input="a", prompt_name="x").message
    assert refusal(parse, "/v1/embeddings", input=[1, 2], input_type="query").param == "input_type"
    ranked = parse("/v1/rerank", query="a", documents="c").prompts
    assert ranked == [ids_of("[CLS] query: a [SEP]"), ids_of("[CLS] document: b c [SEP]")]


def test_another_tokenizers_ids_are_refused_where_that_shows():
    parse = server(EMBEDS)
    for foreign in ([[5, 6]], [[1, 15339, 2]]):
        error = refusal(parse, "/v1/embeddings", input=foreign)
        assert error.param == "input[0]"
        assert "check_embedding_ctx_length=False" in error.message
    assert parse("/v1/embeddings", input=[1, 5, 2]).prompts == [[1, 5, 2]]
    assert parse("/v1/embeddings", input=[5], add_special_tokens=True).prompts == [[1, 5, 2]]
    assert parse("/v1/embeddings", input=[5], add_special_tokens=False).prompts == [[5]]
    cut = parse("/v1/embeddings", input=[1, 5, 6, 7, 2], truncate_prompt_tokens=3)
    assert cut.prompts == [[1, 5, 2]]


def test_a_conversation_is_rendered_as_a_finished_one():
    parse = server(SCORES, "decoder", TEMPLATE)
    one = [{"role": "user", "content": "tide"}]
    wanted = ids_of("user: tide [SEP] [END]")
    assert parse("/classify", messages=one).prompts == [wanted]
    assert parse("/classify", input=[one, one]).prompts == [wanted, wanted]
    opened = parse("/classify", messages=one, add_generation_prompt=True)
    assert opened.prompts == [ids_of("user: tide [SEP] a [END]")]
    long = [{"role": "user", "content": "a " * 30}]
    assert refusal(parse, "/classify", messages=[one, long]).param == "messages[1]"
    assert "no chat template" in refusal(server(SCORES), "/classify", messages=one).message


def test_a_templated_pair_that_is_cut_keeps_the_templates_end():
    parse = server(Pooling("classify", 1, uses_chat_template=True), "decoder", TEMPLATE)
    fields = {"query": "a", "instruction": "c", "truncate_prompt_tokens": 11}
    request = parse("/v1/rerank", documents=["b", "b " * 100_000], **fields)
    wanted = [f"c query: a [SEP] document: {kept} [SEP] [END]" for kept in ("b", "b b")]
    assert request.prompts == list(map(ids_of, wanted))


def test_a_template_is_told_whether_a_text_is_a_query_or_a_document():
    pooling = Pooling("embed", 8, uses_chat_template=True)
    parse = server(pooling, "decoder", "{{ task }} : {{ messages[0].content }}")
    ranked = parse("/rerank", query="a", documents="b").prompts
    assert ranked == [ids_of("query: a"), ids_of("document: b")]
    assert parse("/v1/embeddings", input="a").prompts == [ids_of(": a")]


def test_a_template_may_read_parts_but_must_show_both_texts():
    pooling = Pooling("classify", 1, uses_chat_template=True)
    of_parts = "{% for m in messages %} {{ m.content[0].text }} [SEP]{% endfor %}"
    request = server(pooling, "decoder", of_parts)("/rerank", query="tide", documents="gate")
    assert request.prompts == [ids_of("tide [SEP] gate [SEP]")]
    parse = server(pooling, "decoder", "{{ messages[0].content }}")
    assert "'document'" in refusal(parse, "/rerank", query="tide", documents="gate").message


def test_counts_of_inputs_and_of_their_tokens_are_limited(monkeypatch):
    parse = server(SCORES, max_choices=4)
    assert "--max-choices" in refusal(parse, "/classify", input=["a"] * 5).message
    monkeypatch.setattr(inputs, "MOST_TOKENS", 40)
    error = refusal(parse, "/v1/rerank", query="a " * 10, documents=["b"] * 4)
    assert (error.param, "limit of 40 tokens" in error.message) == ("documents[2]", True)


@pytest.mark.parametrize(
    ("pooling", "path", "fields", "route"),
    [
        (None, "/v1/embeddings", {"input": "a"}, "/v1/chat/completions"),
        (None, "/v1/rerank", {"query": "a", "documents": ["b"]}, "/v1/chat/completions"),
        (EMBEDS, "/classify", {"input": "a"}, "/v1/embeddings"),
        (EMBEDS, "/v1/completions", {"prompt": "a " * 99}, "/v1/embeddings"),
        (EMBEDS, "/v1/responses", {"input": "a"}, "/v1/embeddings"),
        (EMBEDS, "/generate", {"text": "a"}, "/v1/embeddings"),
        (SCORES, "/inference/v1/generate", {"token_ids": [5]}, "/v1/rerank"),
        (SCORES, "/v1/chat/completions", {"messages": [{"role": "user"}]}, "/v1/rerank"),
        (SCORES, "/v1/embeddings", {"input": "a"}, "/v1/rerank"),
        (CLASSIFIES, "/v1/score", {"text_1": "a", "text_2": "b"}, "/classify"),
    ],
)
def test_the_wrong_route_for_a_model_names_the_right_one(pooling, path, fields, route):
    error = refusal(server(pooling), path, **fields)
    assert (error.param, error.code) == ("model", "wrong_task")
    assert f"call {route}" in error.message


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/v1/embeddings", {}, "input"),
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": [[]]}, "input[0]"),
        ("/v1/embeddings", {"input": ["a", 5]}, "input"),
        ("/v1/embeddings", {"input": ["a", None]}, "input"),
        ("/v1/embeddings", {"input": [{"text": "a", "image": "x"}]}, "input"),
        ("/v1/embeddings", {"input": "a", "dimensions": 4}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "use_activation": False}, "use_activation"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 25}, "truncate_prompt_tokens"),
        ("/v1/score", {"text_1": "a", "documents": "b"}, "queries"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "text_1"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": "b", "instruction": "c"}, "instruction"),
    ],
)
def test_a_body_that_cannot_be_honoured_names_its_field(path, fields, param):
    assert refusal(server(EMBEDS), path, **fields).param == param
