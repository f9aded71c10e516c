"""From a request's body to its plan: every check, the chat template and the tokeniser. No I/O."""

import dataclasses
import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import orjson

from gateway.api import constraints, schemas
from gateway.api.parsing import bad, load_json, unknown_fields, validate
from gateway.dispatch.routing import marks_of
from gateway.settings import GatewaySettings
from gateway.text.codec import Codec
from gateway.text.errors import TextError, TooLong
from gateway.valid_request import ReplyOptions, TextOptions, ValidRequest
from tidegate.protocol.model import ModelCard
from tidegate.protocol.sampling import Sampling
from tidegate.runtime.errors import ApiError

_GREEDY_BELOW = 1e-5
_COMPLETION_TOKENS = 16


def check_model(name: str | None, card: ModelCard) -> None:
    if name and name != card.name:
        message = f"the model {name[:200]!r} does not exist; this server has {card.name!r}"
        raise ApiError(404, message, "model", "model_not_found")


@dataclasses.dataclass(frozen=True, slots=True)
class Planner:
    card: ModelCard
    codec: Codec
    settings: GatewaySettings

    def chat(self, body: bytes) -> ValidRequest:
        fields = load_json(body, self.settings.max_json_depth)
        request = validate(schemas.ChatRequest, fields)
        unknown = self._screen(request)
        if request.top_logprobs and not request.logprobs:
            raise bad("top_logprobs", "needs logprobs to be true")
        _at_most("top_logprobs", request.top_logprobs, self.settings.max_top_logprobs)
        constraint = constraints.of_chat(request, fields.get("tools") or [], self.codec)
        prompt = self._conversation(request, request.messages, fields, self.card.max_model_len)
        logprobs = (request.top_logprobs or 0) if request.logprobs else None
        max_tokens = request.max_completion_tokens or request.max_tokens
        sampling = self._sampling(request, max_tokens, logprobs, constraint.grammar)
        text = dataclasses.replace(
            _text_options(request, continues_prompt=bool(request.continue_final_message)),
            tool_format=constraint.tool_format,
            tool_names=constraint.tool_names,
            parallel_calls=request.parallel_tool_calls is not False,
        )
        reply = _reply_options(request, None)
        return self._plan(
            request, request, [prompt], "messages", sampling, constraint.param, text, reply, unknown
        )

    def completion(self, body: bytes) -> ValidRequest:
        request = validate(schemas.CompletionRequest, load_json(body, self.settings.max_json_depth))
        unknown = self._screen(request)
        _at_most("logprobs", request.logprobs, self.settings.max_top_logprobs)
        if (choices := len(request.prompt) * (request.n or 1)) > self.settings.max_choices:
            _at_most("n", request.n, self.settings.max_n)
            raise bad(
                "prompt",
                f"{choices} choices are more than the limit of {self.settings.max_choices}",
            )
        special, limit = request.add_special_tokens is not False, self.card.max_model_len
        with _naming("prompt"):
            prompts = [
                self.codec.encode(prompt, add_special_tokens=special, limit=limit)
                if isinstance(prompt, str)
                else prompt
                for prompt in request.prompt
            ]
        constraint = constraints.of_format(request.response_format, request.structured_outputs)
        max_tokens = _given(
            request.max_completion_tokens, _given(request.max_tokens, _COMPLETION_TOKENS)
        )
        sampling = self._sampling(request, max_tokens, request.logprobs, constraint.grammar)
        if request.echo and request.logprobs is not None:
            sampling = dataclasses.replace(
                sampling, prompt_logprobs=max(request.logprobs, request.prompt_logprobs or 0)
            )
        text = _text_options(request, continues_prompt=True)
        reply = _reply_options(request, None)
        plan = self._plan(
            request, request, prompts, "prompt", sampling, constraint.param, text, reply, unknown
        )
        if not request.echo:
            return plan
        echo = [
            p if isinstance(p, str) else self.codec.decode(p, skip_special_tokens=False)
            for p in request.prompt
        ]
        return dataclasses.replace(plan, reply=_reply_options(request, echo))

    def generate(self, body: bytes) -> ValidRequest:
        request = validate(schemas.GenerateRequest, load_json(body, self.settings.max_json_depth))
        params, prefix = request.sampling_params or schemas.GenerateSampling(), "sampling_params."
        unknown = self._screen(request) + unknown_fields(params, prefix)
        for name in schemas.GenerateSampling.model_fields:
            if (request.model_extra or {}).get(name) is not None:
                raise bad(name, "belongs in sampling_params")
        for name, instead in (
            ("response_format", "structured_outputs"),
            ("max_completion_tokens", "max_tokens"),
        ):
            if (params.model_extra or {}).get(name) or (request.model_extra or {}).get(name):
                raise bad(name, f"not supported on this route; use {prefix}{instead}")
        _at_most(prefix + "logprobs", params.logprobs, self.settings.max_top_logprobs)
        constraint = constraints.of_format(None, params.structured_outputs)
        sampling = self._sampling(params, params.max_tokens, params.logprobs, constraint.grammar)
        text = _text_options(params, continues_prompt=True) if params.stop else None
        usage = bool(request.stream_options and request.stream_options.include_usage)
        reply = ReplyOptions(
            bool(request.stream), usage, spans=True, prompt_logprobs=params.prompt_logprobs
        )
        prompts = [request.token_ids]
        return self._plan(
            request, params, prompts, "token_ids", sampling, constraint.param, text, reply, unknown
        )

    def tokenize(self, body: bytes) -> bytes:
        fields = load_json(body, self.settings.max_json_depth)
        request = validate(schemas.TokenizeRequest, fields)
        self._screen(request)
        # Callers count tokens to learn whether a text fits, so this limit only bounds the work.
        limit = max(16 * self.card.max_model_len, 1 << 20)
        if (request.prompt is None) == (request.messages is None):
            raise bad("prompt", "give either prompt or messages")
        if request.messages:
            tokens = self._conversation(request, request.messages, fields, limit)
        else:
            with _naming("prompt"):
                special = request.add_special_tokens is not False
                tokens = self.codec.encode(
                    request.prompt or "", add_special_tokens=special, limit=limit
                )
        pieces = (
            [self.codec.token_piece(token) for token in tokens]
            if request.return_token_strs
            else None
        )
        return orjson.dumps(
            {
                "count": len(tokens),
                "max_model_len": self.card.max_model_len,
                "tokens": tokens,
                "token_strs": pieces,
            }
        )

    def detokenize(self, body: bytes) -> bytes:
        request = validate(schemas.DetokenizeRequest, load_json(body, self.settings.max_json_depth))
        self._screen(request)
        self._in_vocabulary("tokens", request.tokens)
        return orjson.dumps(
            {"prompt": self.codec.decode(request.tokens, skip_special_tokens=False)}
        )

    def _screen(
        self, request: schemas.Envelope | schemas.TokenizeRequest | schemas.DetokenizeRequest
    ) -> list[str]:
        check_model(request.model, self.card)
        options = getattr(request, "stream_options", None)
        return unknown_fields(request) + (
            unknown_fields(options, "stream_options.") if options else []
        )

    def _conversation(
        self,
        request: schemas.ChatRequest | schemas.TokenizeRequest,
        messages: list[schemas.Message],
        fields: dict[str, Any],
        limit: int,
    ) -> list[int]:
        effort = {"reasoning_effort": request.reasoning_effort} if request.reasoning_effort else {}
        with _naming("messages"):
            return self.codec.encode_chat(
                [_plain_message(index, message) for index, message in enumerate(messages)],
                tools=fields.get("tools"),  # as sent, since a template shows their keys in order
                add_generation_prompt=_given(
                    request.add_generation_prompt, not request.continue_final_message
                ),
                continue_final_message=bool(request.continue_final_message),
                add_special_tokens=bool(request.add_special_tokens),
                template_kwargs=effort | (request.chat_template_kwargs or {}),
                limit=limit,
            )

    def _sampling(
        self,
        fields: schemas.SamplingFields,
        max_tokens: int | None,
        logprobs: int | None,
        grammar: tuple[str, str] | None,
    ) -> Sampling:
        card, settings, defaults = self.card, self.settings, self.card.sampling_defaults
        _at_most("n", fields.n, settings.max_n)
        _at_most("prompt_logprobs", fields.prompt_logprobs, settings.max_prompt_logprobs)
        if len(fields.stop or ()) > settings.max_stop_strings:
            raise bad("stop", f"there may be at most {settings.max_stop_strings} stop strings")
        if max_tokens is not None and (fields.min_tokens or 0) > max_tokens:
            raise bad("min_tokens", f"must not exceed max_tokens, which is {max_tokens}")
        if not all(
            key.isascii() and key.isdigit() and len(key) < 12 for key in fields.logit_bias or ()
        ):
            raise bad("logit_bias", "each key must be a token id")
        bias = {int(key): value for key, value in (fields.logit_bias or {}).items()}
        self._in_vocabulary("logit_bias", list(bias))
        self._in_vocabulary("stop_token_ids", fields.stop_token_ids or [])
        # A grammar that is complete allows nothing but the end, so there it can't be ignored.
        ends = [] if fields.ignore_eos and not grammar else card.eos_token_ids
        temperature = _given(fields.temperature, defaults.get("temperature", 1.0))
        top_p = _given(fields.top_p, defaults.get("top_p", 1.0))
        top_k = _given(fields.top_k, int(defaults.get("top_k", 0))) if top_p else 1
        return Sampling(
            max_tokens=min(
                _given(max_tokens, int(defaults.get("max_new_tokens", card.max_model_len))),
                card.max_model_len,
            ),
            seed=_given(fields.seed, secrets.randbits(63)),
            temperature=temperature if temperature >= _GREEDY_BELOW else 0.0,
            top_k=top_k if 0 < top_k < card.vocab_size else 0,
            top_p=top_p or 1.0,
            min_p=_given(fields.min_p, defaults.get("min_p", 0.0)),
            presence_penalty=fields.presence_penalty or 0.0,
            frequency_penalty=fields.frequency_penalty or 0.0,
            repetition_penalty=_given(
                fields.repetition_penalty, defaults.get("repetition_penalty", 1.0)
            ),
            logit_bias=list(bias.items()),
            min_tokens=min(fields.min_tokens or 0, card.max_model_len),
            stop_token_ids=sorted({*ends, *(fields.stop_token_ids or ())}),
            logprobs=logprobs,
            prompt_logprobs=fields.prompt_logprobs,
            grammar=grammar,
        )

    def _plan(
        self,
        envelope: schemas.Envelope,
        fields: schemas.SamplingFields,
        prompts: list[list[int]],
        prompt_param: str,
        sampling: Sampling,
        grammar_param: str | None,
        text: TextOptions | None,
        reply: ReplyOptions,
        unknown: list[str],
    ) -> ValidRequest:
        context, n = self.card.max_model_len, fields.n or 1
        # Hashed here, since a worker hashes it again for every choice.
        salt = (
            hashlib.sha256(envelope.cache_salt.encode()).hexdigest() if envelope.cache_salt else ""
        )
        if sampling.grammar and len(sampling.grammar[1]) > self.settings.max_grammar_size:
            raise bad(
                grammar_param,
                f"the grammar is longer than the limit of {self.settings.max_grammar_size}",
            )
        _at_most("n", n * len(prompts), self.settings.max_choices)
        for prompt in prompts:
            if not prompt:
                raise bad(prompt_param, "must not be empty")
            if len(prompt) + bool(sampling.max_tokens) > context:
                problem = (
                    f"{len(prompt)} tokens leave no room in the maximum context length of {context}"
                )
                raise bad(prompt_param, problem, "context_length_exceeded")
            self._in_vocabulary(prompt_param, prompt)
        plan = ValidRequest(
            prompts=prompts,
            n=n,
            sampling=sampling,
            seeded=fields.seed is not None,
            text=text,
            reply=reply,
            priority=envelope.priority or 0,
            cache_salt=salt,
            marks=marks_of(prompts[0], salt),
            prompt_param=prompt_param,
            grammar_param=grammar_param,
            request_id=envelope.request_id,
            unknown_fields=unknown,
        )
        if plan.prompt_scores > (limit := self.settings.max_prompt_scores):
            problem = f"tokens times n times alternatives come to {plan.prompt_scores}, over the limit of {limit}"
            raise bad("logprobs" if fields.prompt_logprobs is None else "prompt_logprobs", problem)
        return plan

    def _in_vocabulary(self, param: str, tokens: list[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.card.vocab_size:
                raise bad(
                    param, f"token id {token} is outside the vocabulary of {self.card.vocab_size}"
                )


def _given(value: Any, default: Any) -> Any:
    return default if value is None else value


def _at_most(param: str, value: int | None, limit: int) -> None:
    if value is not None and value > limit:
        raise bad(param, f"{value} is more than the limit of {limit}")


@contextmanager
def _naming(param: str) -> Iterator[None]:
    try:
        yield
    except TextError as error:
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        raise bad(error.param or param, error.message, code) from None


def _plain_message(index: int, message: schemas.Message) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        raise bad(f"messages[{index}].content", f"a {message.role} message needs content")
    for name in ("audio", "function_call"):
        if (message.model_extra or {}).get(name):
            raise bad(f"messages[{index}].{name}", "not supported", "unsupported_parameter")
    plain: dict[str, Any] = {"role": message.role, "content": message.content}
    for name in ("name", "tool_call_id", "reasoning_content"):
        if (value := getattr(message, name)) is not None:
            plain[name] = value
    for call in message.tool_calls or ():
        arguments = call.function.arguments or "{}"
        function = {
            "name": call.function.name,
            "arguments": arguments
            if isinstance(arguments, str)
            else orjson.dumps(arguments).decode(),
        }
        plain.setdefault("tool_calls", []).append(
            {"id": call.id or "", "type": "function", "function": function}
        )
    return plain


def _text_options(fields: schemas.SamplingFields, *, continues_prompt: bool) -> TextOptions:
    include_stop, skip_special = (
        bool(fields.include_stop_str_in_output),
        fields.skip_special_tokens is not False,
    )
    return TextOptions(fields.stop or [], include_stop, skip_special, continues_prompt)


def _reply_options(request: schemas.OpenAIFields, echo: list[str] | None) -> ReplyOptions:
    return ReplyOptions(
        stream=bool(request.stream),
        include_usage=bool(request.stream_options and request.stream_options.include_usage),
        token_ids=bool(request.return_token_ids),
        tokens_as_ids=bool(request.return_tokens_as_token_ids),
        spans=bool(request.return_weight_versions),
        prompt_logprobs=request.prompt_logprobs,
        echo=echo,
    )
