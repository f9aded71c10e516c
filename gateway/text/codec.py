"""One model's tokenizer and chat templates, as the rest of the gateway uses them."""

import functools
import re
import threading
import weakref
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from gateway.text.chat_template import ChatTemplate, Overflow
from gateway.text.detection import detect_formats
from gateway.text.detokenizer import Detokenizer, Vocabulary
from gateway.text.efforts import ThinkingControls
from gateway.text.encoder import Encoder
from gateway.text.errors import TextError, TooLong
from gateway.text.fitting.fitter import Fitter
from gateway.text.formats import HERMES, CallFormat, tags_of
from gateway.text.image_parts import ImageMarks, MarkedImages
from gateway.text.inputs import InputEncoder
from gateway.text.special_tokens import SpecialTokenGuard
from gateway.text.stop import HiddenStops, find_hidden_stops
from gateway.text.template_samples import TemplateSamples
from tidegate.protocol.lark import is_control_token
from tidegate.protocol.model import RESPONSE_TEMPLATE, ModelCard, TokenizerFiles

# Searching a stop string for every special token takes time, and one that names any is short.
_LONGEST_STOP_WITH_TOKENS = 256


class Codec:
    """Safe to share between threads. Encoding releases the GIL, so long inputs belong on one."""

    def __init__(self, files: TokenizerFiles) -> None:
        tokenizer = Tokenizer.from_str(files.tokenizer_json)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        # The tokens that a grammar must name by id, since it never takes them for their text.
        self.control_tokens = {
            token.content: id
            for id, token in tokenizer.get_added_tokens_decoder().items()
            if is_control_token(token.content, special=token.special)
        }
        special_ids = _register_special_tokens(tokenizer, set(files.special_tokens.values()))
        self._token_guard = SpecialTokenGuard(special_ids)
        self._encoder = Encoder(tokenizer, special_ids, self._token_guard)
        self.inputs = InputEncoder(tokenizer)
        self.image_marks = ImageMarks(self._token_guard)
        self._vocabulary = Vocabulary(tokenizer)
        self.encode = self._encoder.encode
        # What `add_special_tokens` puts before and after a text.
        self.added_ids = (self._encoder.prefix, self._encoder.suffix)
        self.token_bytes = self._vocabulary.token_bytes
        self.token_piece = self._vocabulary.token_piece

        templates = {
            name: ChatTemplate(source, files.special_tokens, self._token_guard)
            for name, source in files.chat_templates.items()
            if name in ("default", "tool_use")
        }
        tool_template = templates.get("tool_use", templates.get("default"))
        self._template = templates.get("default")
        self._special_ids = special_ids
        self._special = frozenset(special_ids.values())
        self._hidden_stops = functools.lru_cache(maxsize=64)(self._find_hidden_stops)

        samples = tool_template.samples if tool_template else TemplateSamples()
        self.shows_tools = samples.shows_tools
        self.thinking = tool_template.thinking if tool_template else ThinkingControls()
        self.formats = detect_formats(
            files.chat_templates.get(RESPONSE_TEMPLATE),
            [files.chat_templates[name] for name in templates],
            samples,
            self._without_hidden_tokens,
        )
        fitters = {name: Fitter(each, self.formats.thoughts) for name, each in templates.items()}
        self._fitter = fitters.get("default")
        self._tool_fitter = fitters.get("tool_use", self._fitter)

    def has_the_ids_of(self, other: "Codec") -> bool:
        return other is self or other._vocabulary.digest == self._vocabulary.digest

    def encode_chat(
        self,
        messages: list[dict[str, Any]],
        *,
        tools: list[dict[str, Any]] | None,
        add_generation_prompt: bool,
        continue_final_message: bool,
        add_special_tokens: bool,
        template_kwargs: dict[str, Any],
        limit: int | None,
        images: MarkedImages | None = None,
        call_format: CallFormat = HERMES,
        teaches_format: bool = False,
        after: str = "",
    ) -> list[int]:
        """A conversation's ids. Only the template can put special tokens among them.

        `call_format` is for past calls that the template can't show. If the messages teach that
        format, it also replaces any other in which the template would show them. With `after`,
        only what follows that text is encoded.
        """
        fitter = self._tool_fitter if tools else self._fitter
        if fitter is None:
            raise TextError(
                "This model has no chat template. Send it a prompt on /v1/completions instead."
            )
        max_chars = None
        if limit is not None:
            # A template may loop over every message before it prints anything, so `max_chars`
            # alone would not bound its time. Each message takes at least one token.
            if len(messages) > limit:
                raise TooLong(limit)
            max_chars = limit * (self._encoder.longest_token + len(self._token_guard.mark))
        if images:
            variable = self.image_marks.placeholder_variable
            template_kwargs = template_kwargs | {variable: images.placeholder}
        try:
            text = fitter.render(
                messages,
                tools=tools or None,
                add_generation_prompt=add_generation_prompt,
                continues=continue_final_message,
                template_kwargs=template_kwargs,
                max_chars=max_chars,
                call_format=call_format,
                always_writes_calls=teaches_format and call_format not in self.formats.calls,
            )
        except Overflow:
            assert limit is not None
            raise TooLong(limit) from None
        if images:
            trusted = self._token_guard.add_marks
            text = self.image_marks.replace(text, lambda number: trusted(images.show(number)))
        if after:
            _, _, text = text.partition(after)
        return self._encoder.encode_marked(text, add_special_tokens=add_special_tokens, limit=limit)

    def encode_turns(
        self, turns: list[dict[str, Any]], template_kwargs: dict[str, Any], limit: int
    ) -> list[int]:
        """The template's own rendering of turns with any roles, such as a reranker's."""
        if self._template is None:
            raise TextError("This model has no chat template.")
        variables = self._template.variables(None, False, template_kwargs)
        max_chars = limit * self._encoder.longest_token
        try:
            text = self._template.render(turns, variables, continues=False, max_chars=max_chars)
        except Overflow:
            raise TooLong(limit) from None
        return self._encoder.encode_marked(text, add_special_tokens=False, limit=limit)

    def decode(self, ids: list[int], *, skip_special_tokens: bool) -> str:
        return self._vocabulary.decode(ids, self._special if skip_special_tokens else frozenset())

    def detokenizer(
        self, prompt: list[int], *, skip_special_tokens: bool, tags: Collection[str] = ()
    ) -> Detokenizer:
        """Turns the tokens after `prompt` into text. An empty prompt is the start of a text.

        Special tokens that are among `tags` are never skipped.
        """
        hidden = self._special if skip_special_tokens else frozenset()
        if tags:
            hidden -= {self._special_ids.get(tag) for tag in tags}
        return self._vocabulary.detokenizer(prompt, hidden)

    def hidden_stops(self, stops: list[str], tags: frozenset[str]) -> HiddenStops | None:
        """For a detokenizer that skips special tokens."""
        short = tuple(stop for stop in stops if len(stop) <= _LONGEST_STOP_WITH_TOKENS)
        return self._hidden_stops(short, tags)

    def token_text(self, id: int) -> str:
        return self.token_bytes(id).decode(errors="replace")

    def _find_hidden_stops(
        self, stops: tuple[str, ...], tags: frozenset[str]
    ) -> HiddenStops | None:
        hidden = {text: id for text, id in self._special_ids.items() if text not in tags}
        return find_hidden_stops(stops, hidden)

    def _without_hidden_tokens(self, text: str, format: CallFormat) -> str:
        hidden = [token for token in self._special_ids.keys() - tags_of(format) if token in text]
        return re.sub("|".join(map(re.escape, sorted(hidden, key=len, reverse=True))), "", text)


_files_in_use: weakref.WeakKeyDictionary[Codec, TokenizerFiles] = weakref.WeakKeyDictionary()
_making = threading.Lock()


def codec_of(files: TokenizerFiles) -> Codec:
    """Fleets with equal files share one, since it is large, and loading it holds the GIL."""
    with _making:
        for codec, its_files in _files_in_use.items():
            if its_files == files:
                return codec
        codec = Codec(files)
        _files_in_use[codec] = files
        return codec


def _register_special_tokens(tokenizer: Tokenizer, named: set[str]) -> dict[str, int]:
    """The special tokens' ids. One that the model's config names is special even if unflagged."""
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    ordinary_pieces = [text for text in named - added if tokenizer.token_to_id(text) is not None]
    tokenizer.add_special_tokens(ordinary_pieces)
    return {
        token.content: token_id
        for token_id, token in tokenizer.get_added_tokens_decoder().items()
        if token.special or token.content in named
    }


class AdapterNames(NamedTuple):
    loaded: frozenset[str]
    unloaded: frozenset[str]  # those that the fleet still remembers


NO_ADAPTERS = AdapterNames(frozenset(), frozenset())


@dataclass(frozen=True, slots=True)
class ServedModel:
    card: ModelCard
    files: TokenizerFiles
    codec: Codec
    adapters: AdapterNames = NO_ADAPTERS
