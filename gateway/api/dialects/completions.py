"""OpenAI's /v1/completions."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Annotated

from pydantic import PlainValidator

from gateway.api.dialect import Dialect, Json, ParsedBody, ReplyContext, ReplyOptions
from gateway.api.dialects.choices_reply import ChoicesReply, finish_reason
from gateway.api.validation import constraints
from gateway.api.validation.bodies import Count, bad, validate
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.experts import ExpertFields, as_either_asks
from gateway.api.validation.fields import OpenAIFields, as_token_ids
from gateway.api.validation.prompt_images import check_has_no_image
from gateway.api.validation.unknown_fields import ANYWHERE, check_unknown_fields
from gateway.api.validation.validator import check_at_most, or_default
from gateway.text.codec import Codec
from gateway.text.detokenizer import Detokenizer
from gateway.text.event_buffer import ANSWER
from gateway.text.events import Delta
from gateway.text.lazy_json import lazy_if_long
from tidegate.protocol.sampling import Score

_DEFAULT_MAX_TOKENS = 16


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


class CompletionRequest(OpenAIFields, ExpertFields):
    prompt: Prompts
    logprobs: Count | None = None
    echo: bool | None = None


@dataclass(frozen=True, slots=True)
class _Echo:
    """A prompt that is to be repeated. Its tokens are placed only if they are to be scored."""

    text: str
    offsets: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    alternatives: int = 0  # to show for each token; `prompt_logprobs` may have asked for more


def parse(body: bytes, catalog: Catalog) -> ParsedBody:
    fields = validate(CompletionRequest, catalog.load(body))
    validator = catalog.validator_for(fields.model, body=fields)
    ignored = check_unknown_fields(fields, ANYWHERE)
    limits = validator.settings
    check_at_most("logprobs", fields.logprobs, limits.max_top_logprobs)
    # This is checked before tokenising, which takes long for many prompts.
    choices = len(fields.prompt) * (fields.n or 1)
    if choices > limits.max_choices:
        check_at_most("n", fields.n, limits.max_n)
        raise bad("prompt", f"{choices} choices are more than the limit of {limits.max_choices}")
    special = or_default(fields.add_special_tokens, True)
    encode = partial(validator.encode, "prompt", add_special_tokens=special)
    prompts = [encode(each) if isinstance(each, str) else each for each in fields.prompt]
    for prompt in prompts:
        check_has_no_image("prompt", prompt, validator, "send it in the messages of a chat")
    constraint = constraints.of_format(fields.response_format, fields.structured_outputs)
    sampling = validator.sampling(
        fields, constraint, logprobs=fields.logprobs, default_max_tokens=_DEFAULT_MAX_TOKENS
    )
    sampling = validator.with_named_tokens(sampling, fields.logprob_token_ids)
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
    )
    request = as_either_asks(request, fields, validator, stream=fields.stream)
    echo = None
    if fields.echo:
        echo = [
            _echo(fields.prompt[index], tokens, fields, validator.codec)
            for index, tokens in enumerate(prompts)
        ]
    options = ReplyOptions.of(fields, tokens_as_ids=fields.return_tokens_as_token_ids)
    make_reply = partial(CompletionReply, options, echo)
    return ParsedBody(request, bool(fields.stream), make_reply, fields.request_id, ignored)


def _echo(
    prompt: str | list[int], tokens: list[int], fields: CompletionRequest, codec: Codec
) -> _Echo:
    if fields.logprobs is None:
        is_text = isinstance(prompt, str)
        return _Echo(str(prompt) if is_text else codec.decode(tokens, skip_special_tokens=False))
    # The text is made from the tokens, so that the two agree even if the tokenizer normalises.
    written = _written_by_caller(prompt, len(tokens), fields, codec)
    placer = _TokenPlacer(codec, codec.detokenizer([], skip_special_tokens=False))
    pieces = []
    offsets = []
    names = []
    for position, token in enumerate(tokens):
        if position in written:
            offset, name, text = placer.place(token)
            pieces.append(text)
        else:
            offset = placer.length
            name = _readable_name(codec, token)
        offsets.append(offset)
        names.append(name)
    return _Echo("".join(pieces), offsets, names, fields.logprobs)


def _written_by_caller(
    prompt: str | list[int], tokens: int, fields: CompletionRequest, codec: Codec
) -> range:
    """The positions of the prompt's tokens, less those that the tokenizer added, such as BOS."""
    if not isinstance(prompt, str) or fields.add_special_tokens is False:
        return range(tokens)
    prefix, suffix = codec.added_ids
    has_own_prefix = prompt.startswith(codec.decode(prefix, skip_special_tokens=False))
    return range(0 if has_own_prefix else len(prefix), tokens - len(suffix))


class _TokenPlacer:
    """Finds where each token lies in a text, by a detokenizer like the one that made it."""

    def __init__(self, codec: Codec, detokenizer: Detokenizer, start: int = 0) -> None:
        self.length = start  # of the text so far
        self._codec = codec
        self._detokenizer = detokenizer

    def place(self, token: int) -> tuple[int, str, str]:
        """Its offset in characters, its name, and the text that it completes.

        A character that spans several tokens counts in the first of them. A hidden token has its
        name, but takes no room.
        """
        offset = self.length + self._detokenizer.within_character
        text = self._detokenizer.push(token)
        self.length += len(text)
        name = _readable_name(self._codec, token)
        lost_its_space = name == " " + text  # as a text's first token does under SentencePiece
        return offset, text if lost_its_space else name, text


def _readable_name(codec: Codec, token: int) -> str:
    """A piece of a character is spelled as OpenAI does, since many of them would read alike."""
    data = codec.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class CompletionReply(ChoicesReply):
    def __init__(
        self, options: ReplyOptions, echo: list[_Echo] | None, context: ReplyContext
    ) -> None:
        super().__init__(options, context)
        self._echo = echo  # by prompt
        self._placers: dict[int, _TokenPlacer] = {}  # by choice
        self._text_lengths: dict[int, int] = {}  # likewise

    def envelope(self, version: str) -> Json:
        return self.openai_envelope("text_completion", version)

    def text_entry(self, index: int, text: object, section: int = ANSWER) -> Json:
        return {"index": index, "text": text, "logprobs": None, "finish_reason": None}

    def about_prompt(self, delta: Delta) -> Json:
        return {}  # there may be several prompts, so each entry tells of its own

    def entry(self, delta: Delta) -> Json | None:
        options = self.options
        text = delta.text
        if not (delta.first or text or delta.finish or self.has_logprobs or options.token_ids):
            return None
        if delta.first and self._echo:
            text = self._echo[delta.prompt].text + text
        entry = self.text_entry(delta.index, text)
        entry["finish_reason"] = finish_reason(delta)
        if self.has_logprobs:
            entry["logprobs"] = self._logprobs(delta, len(text))
        if options.token_ids:
            entry["token_ids"] = delta.tokens
        if delta.first and options.token_ids:
            entry["prompt_token_ids"] = self.request.prompts[delta.prompt]
        if delta.first and options.prompt_logprobs is not None:
            entry["prompt_logprobs"] = self.prompt_logprobs(delta)
        return entry

    def _logprobs(self, delta: Delta, text_length: int) -> Json:
        tokens = delta.tokens
        offsets, names = self._place(delta, text_length)
        echoed: list[Score | None] = []
        if delta.first and self._echo and delta.prompt_scores is not None:
            echo = self._echo[delta.prompt]
            tokens = self.request.prompts[delta.prompt] + tokens
            offsets = echo.offsets + offsets
            names = echo.names + names
            echoed = [None, *delta.prompt_scores]  # nothing predicts the first token
            if echo.alternatives != self.request.sampling.prompt_logprobs:
                echoed = [
                    each and (each[0], each[1], each[2][: echo.alternatives]) for each in echoed
                ]
        if self.options.tokens_as_ids:
            names = list(map(self.token_name, tokens))
        logprobs = (score[0] if score else None for score in chain(echoed, delta.scores()))
        scored = zip(tokens, names, chain(echoed, delta.scores()), strict=True)
        tops = (self._top(token, name, score) if score else None for token, name, score in scored)
        return {
            "tokens": names,
            "token_logprobs": lazy_if_long(logprobs, len(tokens)),
            "top_logprobs": lazy_if_long(tops, len(tokens)),
            "text_offset": offsets,
        }

    def _top(self, token: int, name: str, score: Score) -> dict[str, float]:
        """The alternatives and the chosen token, which wins over another that reads alike."""
        logprob, _, alternatives = score
        top: dict[str, float] = {}
        for id, value in alternatives:
            top.setdefault(name if id == token else self._alternative_name(id), value)
        top[name] = logprob
        return top

    def _alternative_name(self, token: int) -> str:
        if self.options.tokens_as_ids:
            return self.token_name(token)
        return _readable_name(self.codec, token)

    def _place(self, delta: Delta, text_length: int) -> tuple[list[int], list[str]]:
        """The offsets and names of the delta's tokens. `text_length` is that of its entry."""
        if delta.first:
            assert self.request.text
            prompt = self.request.prompts[delta.prompt]
            detokenizer = self.request.text.detokenizer(prompt, self.codec)
            start = len(self._echo[delta.prompt].text) if self._echo else 0
            self._placers[delta.index] = _TokenPlacer(self.codec, detokenizer, start)
        length = self._text_lengths.get(delta.index, 0) + text_length
        self._text_lengths[delta.index] = length
        offsets = []
        names = []
        for token in delta.tokens:
            offset, name, _ = self._placers[delta.index].place(token)
            # The tokens of a stop string lie past the end of the text.
            offsets.append(min(offset, length) if delta.finish else offset)
            names.append(name)
        return offsets, names


DIALECT = Dialect("/v1/completions", id_prefix="cmpl-", body=CompletionRequest, parse=parse)
