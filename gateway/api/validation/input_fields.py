"""The fields that the routes for embeddings and scores share."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from gateway.api.validation.bodies import AllowsFloat, Body, Int64
from gateway.api.validation.chat_messages import Tool
from gateway.api.validation.fields import LONGEST_VERSION, as_token_ids
from gateway.api.validation.unknown_fields import Unsupported, UnsupportedFields, all_of

# As in unknown_fields.py. These are vLLM's, SGLang's, TEI's, Cohere's, Jina's and Voyage's.
UNSUPPORTED: UnsupportedFields = {
    **all_of("lora_path lora_request", "a model that embeds or classifies takes no adapter"),
    **all_of("image_data images media_io_kwargs mm_processor_kwargs", "send text"),
    **all_of("late_chunking return_multivector", "an input gets one vector"),
    **all_of("normalize normalized", "use use_activation", (True,)),
    **all_of("embed_dtype output_dtype", "vectors are float32", ("float32", "float")),
    **all_of("embedding_type encoding_type", "use encoding_format", ("float", ["float"])),
    **all_of("apply_softmax item_first label_token_ids", "use prompt_logprobs on /v1/completions"),
    "endianness": Unsupported("vectors are little-endian", ("native", "little")),
    "embd_normalize": Unsupported("use use_activation", (2,)),
    "output_dimension": Unsupported("use dimensions"),
    "raw_scores": Unsupported("set use_activation to false"),
    "padding": Unsupported("inputs are never padded", ("do_not_pad",)),
    "chat_template": Unsupported("the model's own template is used"),
    "task": Unsupported("use input_type or prompt_name", ("embed", "classify")),
    "truncation": Unsupported("use truncate"),
    "truncation_direction": Unsupported("use truncation_side", ("right", "Right")),
    "max_chunks_per_doc": Unsupported("split the documents, or set truncate", (1,)),
    "rank_fields": Unsupported("send each document as one text", (["text"],)),
    "relevant_spans": Unsupported("a document gets one score"),
    "stream": Unsupported("the reply comes whole"),
}
_MEDIA = ("audio", "content", "image", "image_url", "pdf", "video")


def _as_text(item: object) -> str:
    """Cohere's callers keep an id or a source beside a document's text, which alone is read."""
    match item:
        case str(text):
            return text
        case {"text": str(text), **others} if not any(map(others.get, _MEDIA)):
            return text
    raise ValueError('expected a string, or an object with a string in "text" and no other media')


def _as_texts(value: object) -> list[str]:
    items: list[Any] = value if isinstance(value, list) else [value]
    if set(map(type, items)) <= {str}:
        return items
    texts = []
    for index, item in enumerate(items):
        try:
            texts.append(_as_text(item))
        except ValueError as error:
            raise ValueError(f"item {index}: {error}") from None
    return texts


def _as_inputs(value: object) -> list[str] | list[list[int]]:
    if not isinstance(value, str | list):
        raise ValueError("expected a string, a list of token ids, or a list of either")
    if value and isinstance(value[0], list):
        return [as_token_ids(item) for item in value]
    if value and isinstance(value[0], int | float):
        return [as_token_ids(value)]
    return _as_texts(value)


class Document(Body):
    text: str


Text = Annotated[str, PlainValidator(_as_text, json_schema_input_type=str | Document)]
Texts = Annotated[
    list[str], PlainValidator(_as_texts, json_schema_input_type=str | list[str | Document])
]
TextsOrIds = Annotated[
    list[str] | list[list[int]],
    PlainValidator(
        _as_inputs, json_schema_input_type=str | list[str] | list[int] | list[list[int]]
    ),
]


class InputFields(Body):
    model: str | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1), AllowsFloat] | None = None
    truncate: bool | None = None  # TEI's and Jina's way to ask for the model's own length
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    prompt_name: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    priority: Int64 | None = None
    request_id: Annotated[str, Field(max_length=512)] | None = None
    weight_version: Annotated[str, Field(min_length=1, max_length=LONGEST_VERSION)] | None = None
    cache_salt: str | None = None  # nothing of an input is cached
    user: str | None = None


class SingleInputFields(InputFields):
    """Of the routes whose inputs aren't pairs."""

    input: TextsOrIds | None = None
    # One conversation or a list of them, whose messages are checked once they have been counted.
    messages: list[dict[str, Any] | list[dict[str, Any]]] | None = None
    tools: list[Tool] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


def with_messages_in_place(body: dict[str, Any]) -> dict[str, Any]:
    """vLLM also takes conversations as `input`."""
    match body.get("input"):
        case [{"role": _}, *_] | [[{"role": _}, *_], *_] if body.get("messages") is None:
            return body | {"input": None, "messages": body["input"]}
    return body
