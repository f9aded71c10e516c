"""From a body's bytes to its model, or to a 400 that names the cause."""

import codecs
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, ValidationError

from tidegate.runtime.errors import ApiError

M = TypeVar("M", bound=BaseModel)

# Fields of OpenAI's or vLLM's that would change the answer, and that we therefore can't ignore.
_UNSUPPORTED = {
    "allowed_token_ids": "use logit_bias or structured_outputs",
    "audio": "this server gives text only",
    "bad_words": "use logit_bias",
    "chat_template": "the model's own template is used",
    "documents": "put them in a message",
    "echo": "it is for /v1/completions",
    "features": "this server takes text only",
    "function_call": "use tool_choice",
    "functions": "use tools",
    "kv_transfer_params": "the gateway places requests itself",
    "logits_processors": "this server runs no code of a caller's",
    "logprob_token_ids": "use the top logprobs",
    "lora_request": "merge the adapter into the weights",
    "prompt_embeds": "send text or token ids",
    "repetition_detection": "use the penalties or max_tokens",
    "structural_tag": "use structured_outputs",
    "suffix": "write the model's own fill-in-the-middle prompt",
    "thinking_token_budget": "use max_tokens",
    "truncate_prompt_tokens": "shorten the prompt",
    "use_beam_search": "this server only samples",
    "web_search_options": "use tools",
}
# Fields that change nothing in the answer, and need no line in the log.
_HARMLESS = {
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "detokenize",
    "output_kind",
}


def bad(param: str | None, problem: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param}: {problem}" if param else problem, param, code)


def load_json(body: bytes, max_depth: int) -> dict[str, Any]:
    try:
        # Windows PowerShell saves text as UTF-16.
        if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            body = body.decode("utf-16").encode()
        value = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise bad(None, _why_not_json(body, error)) from None
    if not isinstance(value, dict):
        raise bad(None, "the body must be a JSON object")
    if body.count(b"[") + body.count(b"{") > max_depth:
        level: list[Any] = [value]
        for _ in range(max_depth):
            children = (node.values() if isinstance(node, dict) else node for node in level)
            level = [item for items in children for item in items if isinstance(item, dict | list)]
        if level:
            raise bad(None, f"the body is nested deeper than the limit of {max_depth}")
    return value


def _why_not_json(body: bytes, error: ValueError) -> str:
    if not body.strip():
        return "the body is empty; expected a JSON object"
    if body.startswith(b"\x1f\x8b"):
        return "the body is compressed with gzip; send plain JSON"
    try:
        body.decode()
    except UnicodeDecodeError as undecodable:
        return f"the body is not UTF-8: see byte {undecodable.start}"
    return f"the body is not valid JSON: {error}"


def validate(model: type[M], fields: dict[str, Any]) -> M:
    try:
        return model.model_validate(fields)
    except ValidationError as errors:
        error = errors.errors(include_url=False, include_input=False)[0]
        path = "".join(
            f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in error["loc"]
        )
        problem = "expected an object" if error["type"] == "model_type" else error["msg"]
        raise bad(path.lstrip("."), problem.removeprefix("Value error, ")) from None


def unknown_fields(body: BaseModel, prefix: str = "") -> list[str]:
    """The names of fields to ignore. Raises for a known one that is not supported."""
    unknown: list[str] = []
    for name, value in (body.model_extra or {}).items():
        advice = "use structured_outputs" if name.startswith("guided_") else _UNSUPPORTED.get(name)
        if name == "best_of" and value not in (1, getattr(body, "n", None)):
            advice = "ask for n choices with logprobs"
        elif name == "modalities" and value != ["text"]:
            advice = "this server gives text only"
        if advice and (value or (value == 0 and name == "thinking_token_budget")):
            raise bad(prefix + name, f"not supported; {advice}", "unsupported_parameter")
        if not advice and name not in _HARMLESS and len(unknown) < 16:
            unknown.append(prefix + name[:80])
    return unknown
