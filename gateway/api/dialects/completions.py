"""OpenAI's /v1/completions."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Annotated

from pydantic import PlainValidator

from gateway.api.dialect import Dialect, ParsedBody, ReplyContext
from gateway.api.dialects.choices_reply import ChoicesReply, Json, ReplyOptions, finish_reason
from gateway.api.dialects.lazy_json import lazy_if_long
from gateway.api.validation import constraints
from gateway.api.validation.bodies import Count, bad, validate
from gateway.api.validation.fields import OpenAIFields, as_token_ids
from gateway.api.validation.validator import (
    Validator,
    blaming,
    check_at_most,
    or_default,
    text_options,
)
from gateway.text.codec import Codec
from gateway.text.events import Delta
from tidegate.protocol.sampling import Score

_DEFAULT_MAX_TOKENS = 16
_UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def _as_prompts(value: object) -> list[str] | list[list[int]]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, list):
        kinds = set(map(type, value))
        if kinds == {str}:
            return value
        if kinds == {list}:
            return [as_token_ids(item) for item in value]
        if kinds <= {int, float}:
            return [as_token_ids(value)]
    raise ValueError("expected a string, a list of token ids, or a list of either")


Prompts = Annotated[
    list[str] | list[list[int]],
    PlainValidator(
        _as_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]]
    ),
]


class CompletionRequest(OpenAIFields):
    prompt: Prompts
    logprobs: Count | None = None
    echo: bool | None = None


def parse(body: bytes, validator: Validator) -> ParsedBody:
    fields = validate(CompletionRequest, validator.load(body))
    ignored = validator.check_envelope(fields)
    limits = validator.settings
    check_at_most("logprobs", fields.logprobs, limits.max_top_logprobs)
    # This is checked before tokenising, which takes long for many prompts.
    choices = len(fields.prompt) * (fields.n or 1)
    if choices > limits.max_choices:
        check_at_most("n", fields.n, limits.max_n)
        raise bad("prompt", f"{choices} choices are more than the limit of {limits.max_choices}")
    prompts = [_as_tokens(prompt, fields, validator) for prompt in fields.prompt]
    constraint = constraints.of_format(fields.response_format, fields.structured_outputs)
    max_tokens = fields.max_completion_tokens or or_default(fields.max_tokens, _DEFAULT_MAX_TOKENS)
    sampling = validator.sampling(
        fields, constraint, max_tokens=max_tokens, logprobs=fields.logprobs
    )
    if fields.echo and fields.logprobs is not None:
        alternatives = max(fields.logprobs, fields.prompt_logprobs or 0)
        sampling = replace(sampling, prompt_logprobs=alternatives)
    request = validator.request(
        fields,
        fields,
        prompts=prompts,
        prompt_param="prompt",
        sampling=sampling,
        constraint=constraint,
        text=text_options(fields, continues_prompt=True),
    )
    echo = [_as_text(prompt, validator.codec) for prompt in fields.prompt] if fields.echo else None
    make_reply = partial(CompletionReply, ReplyOptions.of(fields), echo)
    return ParsedBody(request, bool(fields.stream), make_reply, fields.request_id, ignored)


def _as_tokens(
    prompt: str | list[int], fields: CompletionRequest, validator: Validator
) -> list[int]:
    if not isinstance(prompt, str):
        return prompt
    with blaming("prompt"):
        return validator.codec.encode(
            prompt,
            add_special_tokens=or_default(fields.add_special_tokens, True),
            limit=validator.card.max_model_len,
        )


def _as_text(prompt: str | list[int], codec: Codec) -> str:
    return prompt if isinstance(prompt, str) else codec.decode(prompt, skip_special_tokens=False)


class CompletionReply(ChoicesReply):
    def __init__(
        self, options: ReplyOptions, echo: list[str] | None, context: ReplyContext
    ) -> None:
        super().__init__(options, context)
        self._echo = echo  # each prompt's text, if it is to be repeated
        self._next_offsets: dict[int, int] = {}  # by choice

    def envelope(self, version: str) -> Json:
        return self.openai_envelope("text_completion", version)

    def text_entry(self, index: int, text: object) -> Json:
        return {"index": index, "text": text, "logprobs": None, "finish_reason": None}

    def entry(self, delta: Delta) -> Json | None:
        options = self.options
        text = delta.text
        if not (delta.first or text or delta.finish or self.has_logprobs or options.token_ids):
            return None
        if delta.first and self._echo:
            text = self._echo[delta.prompt] + text
        entry = self.text_entry(delta.index, text)
        entry["finish_reason"] = finish_reason(delta)
        if self.has_logprobs:
            entry["logprobs"] = self._logprobs(delta)
        if options.token_ids:
            entry["token_ids"] = delta.tokens
        if delta.first and options.token_ids:
            entry["prompt_token_ids"] = self.request.prompts[delta.prompt]
        if delta.first and options.prompt_logprobs is not None:
            entry["prompt_logprobs"] = self.prompt_logprobs(delta)
        return entry

    def _logprobs(self, delta: Delta) -> Json:
        tokens = delta.tokens
        echoed: list[Score | None] = []
        if delta.first and self._echo and delta.prompt_scores is not None:
            tokens = self.request.prompts[delta.prompt] + tokens
            echoed = [None, *delta.prompt_scores]  # nothing predicts the first token
        logprobs = (score[0] if score else None for score in chain(echoed, delta.scores()))
        scored = zip(tokens, chain(echoed, delta.scores()), strict=True)
        tops = (self._top(token, score) if score else None for token, score in scored)
        return {
            "tokens": lazy_if_long(map(self.token_name, tokens), len(tokens)),
            "token_logprobs": lazy_if_long(logprobs, len(tokens)),
            "top_logprobs": lazy_if_long(tops, len(tokens)),
            "text_offset": self._offsets(delta.index, tokens),
        }

    def _top(self, token: int, score: Score) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two that read alike, the likelier is kept."""
        logprob, _, alternatives = score
        top: dict[str, float] = {}
        for id, value in [*alternatives[: self.request.sampling.logprobs], (token, logprob)]:
            top.setdefault(self.token_name(id), value)
        return top

    def _offsets(self, index: int, tokens: list[int]) -> list[int]:
        """In characters. One that spans several tokens counts in the token where it begins."""
        offsets = []
        offset = self._next_offsets.get(index, 0)
        for token in tokens:
            offsets.append(offset)
            offset += len(self.codec.token_bytes(token).translate(None, _UTF8_CONTINUATION_BYTES))
        self._next_offsets[index] = offset
        return offsets


DIALECT = Dialect("/v1/completions", id_prefix="cmpl-", body=CompletionRequest, parse=parse)
