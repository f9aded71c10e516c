import base64
import hashlib
from functools import cache
from urllib.parse import quote, quote_from_bytes

import pytest

from gateway.api.dialects import messages, responses
from gateway.text.interruption import Budget, Interrupted
from gateway.text.sandbox import compile_template
from tests.support import published_templates
from tests.support.images import (
    PAD,
    SightedModel,
    asking,
    claiming_size,
    data_url,
    part,
    picture,
    with_results,
)
from tests.support.scripted_model import ScriptedModel
from tidegate.runtime.errors import ApiError

RED, BLUE, WIDE = picture("red"), picture("blue"), picture("green", (48, 16))
BASE64 = base64.b64encode(RED).decode()
PLACEHOLDERS = {
    "qwen2_5_vl": PAD,
    "qwen3_vl": PAD,
    "qwen3_5_think": PAD,
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
    "smolvlm": "<image>",
    "llava_next": "<image>",
    "lfm2_2_5_vl": "<image>",
    "mistral_medium_3_5": "[IMG]",
}
BAD = {
    "is damaged": data_url(RED[:-30]),
    "is not a PNG": data_url(b"<svg/>"),
    "is not valid base64": "data:image/png;base64,é!",
    "no comma": "data:image/png",
    "--max-image-pixels": data_url(claiming_size(9000, 9000)),
    "--max-image-size": data_url(RED + bytes(2000)),
    "aspect ratio": data_url(picture(size=(500, 2))),
    "--allowed-media-domains": "http://127.0.0.1/cat.png",
    "needs a data URL": "file:///cat.png",
}


@cache
def model_of(template="qwen3_vl", **settings):
    return SightedModel(template, PLACEHOLDERS[template], **settings)


def files_in(model, **body):
    request = model.parse(**body).request
    return [image.file for images in request.images for image in images]


def refusal(model, **body):
    with pytest.raises(ApiError) as raised:
        model.parse(**body)
    assert raised.value.status == 400
    return raised.value


@pytest.mark.parametrize("template", PLACEHOLDERS)
def test_a_prompt_is_the_one_that_its_template_makes_of_the_parts(template):
    def turns(first, second):
        texts = [{"type": "text", "text": text} for text in ("Compare\n", " with", "And this?")]
        return [
            {"role": "user", "content": [texts[0], first, texts[1], second]},
            {"role": "assistant", "content": [{"type": "text", "text": "They differ."}]},
            {"role": "user", "content": [first, texts[2]]},
        ]

    model = model_of(template)
    token = PLACEHOLDERS[template]
    image = {"type": "image"}
    plain = compile_template(published_templates.source_of(template), str).render(
        messages=turns(image, image), add_generation_prompt=True, **model.files.special_tokens
    )
    first, *rest = plain.split(token)
    expected = first + "".join(token * n + text for n, text in zip((4, 3, 4), rest, strict=True))
    assert model.prompt(messages=turns(part(RED), part(WIDE))) == expected


@pytest.mark.parametrize("template", PLACEHOLDERS)
def test_an_image_in_any_role_reaches_the_prompt_at_its_own_place(template):
    calls = [{"id": id * 9, "function": {"name": "look", "arguments": "{}"}} for id in "ab"]
    system, user = picture("black"), picture("white")
    conversation = [
        {"role": "system", "content": [part(system)]},
        *asking(user),
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b" * 9, "content": [part(WIDE)]},
        {"role": "tool", "tool_call_id": "a" * 9, "content": [part(RED), part(BLUE)]},
    ]
    model = model_of(template)
    request = model.parse(messages=conversation).request
    [prompt], [images] = request.prompts, request.images
    assert [image.file for image in images] == [system, user, RED, BLUE, WIDE]
    spans = [prompt[image.start : image.end] for image in images]
    assert spans == [[model.card.images.token_id] * n for n in (4, 4, 4, 4, 3)]
    assert "'type'" not in model.prompt(messages=conversation)


def test_an_image_that_a_template_would_drop_gets_the_templates_own_frame():
    prompt = model_of().prompt(messages=[{"role": "system", "content": [part(RED)]}, *asking()])
    assert f"system\n<|vision_start|>{PAD * 4}<|vision_end|><|im_end|>" in prompt


def test_the_three_apis_give_one_prompt_with_the_same_images():
    text = {"type": "text", "text": "What is this?"}
    call = {"id": "call0", "function": {"name": "look", "arguments": "{}"}}
    chat = [
        *asking(RED),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call0", "content": [part(RED), text]},
    ]
    parts = [{"type": "input_image", "image_url": data_url(RED)}, text | {"type": "input_text"}]
    items = [
        {"role": "user", "content": parts},
        {"type": "function_call", "call_id": "call0", **call["function"]},
        {"type": "function_call_output", "call_id": "call0", "output": parts},
    ]
    source = {"type": "base64", "media_type": "image/png", "data": BASE64}
    blocks = [{"type": "image", "source": source}, text]
    use = {"type": "tool_use", "id": "call0", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "call0", "content": blocks}
    turns = [
        {"role": "user", "content": blocks},
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result]},
    ]
    model = model_of()
    expected = model.parse(messages=chat).request
    assert len(expected.images[0]) == 2
    for parsed in (
        model.parse(responses, input=items, store=False),
        model.parse(messages, messages=turns, max_tokens=1),
    ):
        assert parsed.request.prompts == expected.prompts
        assert parsed.request.images == expected.images


def test_text_that_spells_the_image_token_stays_text():
    model = model_of()
    request = model.parse(messages=[*asking(text=PAD * 4), *asking(RED)]).request
    [prompt], [[image]] = request.prompts, request.images
    assert prompt.count(model.card.images.token_id) == 4
    assert image.start > 4 * len(PAD)


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/jpeg;base64,{BASE64}",
        f"DATA:;charset=utf-8;BASE64,{BASE64}",
        "data:image/png;base64," + base64.encodebytes(RED).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(RED).decode().rstrip("="),
        "data:image/png;base64," + quote(BASE64, safe=""),
        "data:image/png," + quote_from_bytes(RED),
    ],
    ids=["wrong type", "no type", "line breaks", "URL-safe", "quoted", "not base64"],
)
def test_a_data_url_may_be_written_in_any_usual_way(url):
    [[image]] = model_of().parse(messages=asking(url)).request.images
    assert (image.file, image.digest) == (RED, hashlib.sha256(RED).hexdigest())


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_image_is_named_in_a_400_but_left_out_of_a_result(cause):
    model = model_of(max_image_size=2000)
    error = refusal(model, messages=asking(RED, BAD[cause]))
    assert (error.param, error.code) == ("messages[0].content[1]", "invalid_image")
    assert cause in error.message

    conversation = with_results(BAD[cause], BLUE)
    assert files_in(model, messages=conversation) == [BLUE]
    assert cause in model.prompt(messages=conversation).partition("An image was left out")[2]


def test_past_the_count_the_oldest_results_give_way():
    model = model_of(max_images=2)
    assert files_in(model, messages=with_results(RED, BLUE) + asking(WIDE)) == [BLUE, WIDE]
    error = refusal(model, messages=asking(RED, RED, RED))
    assert error.param == "messages[0].content[2]"
    assert "--max-images" in error.message


def test_a_text_model_refuses_a_users_image_and_is_told_of_a_results():
    model = ScriptedModel(published_templates.files_of("qwen3"))
    assert "takes text only" in refusal(model, messages=asking(RED)).message
    assert not model.parse(messages=with_results(RED)).request.needed_features
    line = "[An image was left out here: this model takes text only.]"
    assert line in model.prompt(messages=with_results(RED))


def test_images_count_against_the_context():
    model = SightedModel(context=100)
    error = refusal(model, messages=asking(picture(size=(256, 256))))
    assert error.code == "context_length_exceeded"


@pytest.mark.parametrize("conversation", [asking, with_results])
def test_no_more_sizes_are_asked_for_once_the_context_is_full(conversation):
    first = 100 if conversation is asking else 200  # the gateway remembers sizes
    files = [picture(size=(first + extra, 99)) for extra in range(40)]
    model = SightedModel(context=100)
    assert refusal(model, messages=conversation(*files)).code == "context_length_exceeded"
    assert len(model.answers) == 4
    assert len(SightedModel().parse(messages=conversation(*files)).request.images[0]) == 40


def test_routing_tells_images_of_one_size_apart_from_where_they_begin():
    def prefixes(file):
        conversation = asking(text="x" * 64) + asking(file, text="y" * 64)
        return model_of().parse(messages=conversation).request.prefixes

    start = (
        model_of().parse(messages=asking(text="x" * 64) + asking(RED)).request.images[0][0].start
    )
    assert prefixes(RED) == prefixes(RED)
    for red, blue in zip(prefixes(RED), prefixes(BLUE), strict=True):
        assert (red == blue) == (red.length <= start)


def test_a_budget_as_small_as_the_event_loops_decodes_nothing(monkeypatch):
    monkeypatch.setattr("gateway.images.files.stop_if_asked", lambda: None)
    with pytest.raises(Interrupted), Budget(0.01):
        model_of().parse(messages=asking(data_url(b"were it opened, this would be a 400")))
