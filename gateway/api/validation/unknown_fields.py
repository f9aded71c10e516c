"""Fields that a body's model doesn't declare: which are refused, and which are ignored."""

from gateway.api.validation.bodies import Body, bad

_MOST_TO_LOG = 16

# Fields of OpenAI's or vLLM's that would change the answer, and that we therefore can't ignore.
_UNSUPPORTED = {
    "allowed_token_ids": "use logit_bias or structured_outputs",
    "audio": "this server gives text only",
    "bad_words": "use logit_bias",
    "chat_template": "the model's own template is used",
    "content_parts": "this server takes text only",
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
    "routed_experts_prompt_start",
}


def check_unknown_fields(body: Body, prefix: str = "") -> list[str]:
    """The names of the fields to ignore and log. Raises for one that is not supported."""
    ignored: list[str] = []
    for name, value in body.other_fields.items():
        advice = _advice(body, name, value)
        # Null, false or an empty list asks for nothing, but a budget of 0 does.
        asks_for_something = value or (name == "thinking_token_budget" and value == 0)
        if advice and asks_for_something:
            raise bad(prefix + name, f"not supported; {advice}", "unsupported_parameter")
        if not advice and name not in _HARMLESS and len(ignored) < _MOST_TO_LOG:
            ignored.append(prefix + name[:80])
    return ignored


def _advice(body: Body, name: str, value: object) -> str | None:
    """What to do instead, if the field is not supported."""
    if name.startswith("guided_"):
        return "use structured_outputs"
    if name == "best_of" and value not in (1, getattr(body, "n", None)):
        return "ask for n choices with logprobs"
    if name == "modalities" and value != ["text"]:
        return "this server gives text only"
    return _UNSUPPORTED.get(name)
