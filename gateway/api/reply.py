"""What the three inference routes' replies share. Each subclass adds its route's shapes."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import orjson

from gateway.api.offload import Job
from gateway.dispatch.choice import Choice
from gateway.dispatch.workers import ServedModel
from gateway.valid_request import ValidRequest
from tidegate.protocol.sampling import Score

Json = dict[str, Any]
_HOLE = orjson.Fragment(b"\0")  # never in JSON, so a rendered chunk can be split at it


class Reply(ABC):
    job: ClassVar[Job]
    id_prefix: ClassVar[str]

    def __init__(
        self, id: str, plan: ValidRequest, model: ServedModel, fleet_version: Callable[[], str]
    ) -> None:
        self.id, self.plan, self.options = id, plan, plan.reply
        self.codec, self.model_name = model.codec, model.card.name
        self.created = int(time.time())
        self._fleet_version = fleet_version
        self._shown: dict[int, int] = {}  # how many tokens; absent until a choice's first chunk
        self._templates: dict[int, tuple[str | None, bytes, bytes]] = {}
        self._prompt_logprobs: dict[int, orjson.Fragment] = {}
        plain = plan.text and not plan.text.tool_format and plan.sampling.logprobs is None
        self._text_only = bool(plain) and not plan.reply.token_ids and self.job != "generate"

    @abstractmethod
    def envelope(self, version: str, streaming: bool) -> Json: ...

    @abstractmethod
    def render(self, choice: Choice, text: Any, start: int, first: bool) -> Json | None:
        """A choice's entry, for `text` and its tokens from `start` on. None if there is nothing to say."""

    def opening(self, choice: Choice) -> Json | None:
        """An entry that precedes a streamed choice's first output."""
        return None

    def about_prompt(self, choice: Choice) -> Json:
        """What goes beside `choices`, once."""
        return {}

    def event(self, choice: Choice) -> bytes:
        """The server-sent event for what a choice has gained."""
        text = "".join(choice.text)
        choice.text.clear()
        start = self._shown.get(choice.index)
        if self._text_only and start is not None and not choice.finish:
            # Nearly every token takes this path: the chunk is rendered once, with a hole for the text.
            if not text:
                return b""
            template = self._templates.get(choice.index)
            if not template or template[0] != choice.version:
                before, after = self._chunk(choice, self._entry(choice, _HOLE, start, False)).split(
                    b"\0"
                )
                template = self._templates[choice.index] = choice.version, before, after
            return template[1] + orjson.dumps(text) + template[2]
        self._shown[choice.index] = len(choice.tokens)
        entry = self._entry(choice, text, start or 0, start is None)
        if start is not None:
            return self._chunk(choice, entry)
        about = self.about_prompt(choice) if len(self._shown) == 1 else None
        if opening := self.opening(choice):
            return self._chunk(choice, opening, about) + self._chunk(choice, entry)
        return self._chunk(choice, entry, about)

    def closing_events(self, choices: list[Choice]) -> bytes:
        if not self.options.include_usage:
            return b""
        return _event(
            {
                **self.envelope(self._last_version(choices), True),
                "choices": [],
                "usage": usage(self.plan, choices),
            }
        )

    def whole(self, choices: list[Choice]) -> bytes:
        # Each is encoded by itself, so that a thread doing this often lets the event loop run.
        entries = [
            orjson.Fragment(orjson.dumps(self._entry(c, "".join(c.text), 0, True))) for c in choices
        ]
        envelope = self.envelope(self._last_version(choices), False)
        return orjson.dumps(
            {
                **envelope,
                "choices": entries,
                "usage": usage(self.plan, choices),
                **self.about_prompt(choices[0]),
            }
        )

    def token_name(self, token: int) -> str:
        return f"token_id:{token}" if self.options.tokens_as_ids else self.codec.token_text(token)

    def prompt_logprobs(self, choice: Choice) -> orjson.Fragment | None:
        """vLLM's shape: for each prompt token but the first, it and its likeliest rivals by token id."""
        if self.options.prompt_logprobs is None or choice.prompt_scores is None:
            return None

        def entry(token: int, score: Score) -> Json:
            ranked = {
                id: (logprob, rank)
                for rank, (id, logprob) in enumerate(score[2][: self.options.prompt_logprobs], 1)
            }
            return {
                str(id): {
                    "logprob": logprob,
                    "rank": rank,
                    "decoded_token": self.codec.token_text(id),
                }
                for id, (logprob, rank) in ({token: score[:2]} | ranked).items()
            }

        if choice.prompt not in self._prompt_logprobs:
            # Position by position, so that the dicts of a whole prompt never exist at once.
            entries = map(entry, self.plan.prompts[choice.prompt][1:], choice.prompt_scores)
            encoded = b",".join([b"null", *map(orjson.dumps, entries)])
            self._prompt_logprobs[choice.prompt] = orjson.Fragment(b"[%b]" % encoded)
        return self._prompt_logprobs[choice.prompt]

    def _entry(self, choice: Choice, text: Any, start: int, first: bool) -> Json | None:
        entry = self.render(choice, text, start, first)
        if entry and choice.finish:
            entry["stop_reason"] = choice.stop_reason
            if self.options.spans:
                entry["weight_versions"] = choice.spans()
        return entry

    def _chunk(self, choice: Choice, entry: Json | None, about: Json | None = None) -> bytes:
        if not entry:
            return b""
        chunk = {**self.envelope(choice.version or self._fleet_version(), True), "choices": [entry]}
        if self.options.include_usage:
            chunk["usage"] = None
        return _event(chunk | about if about else chunk)

    def _last_version(self, choices: list[Choice]) -> str:
        return max(choices, key=lambda choice: len(choice.tokens)).version or self._fleet_version()


def usage(plan: ValidRequest, choices: list[Choice]) -> Json:
    prompt, completion = sum(map(len, plan.prompts)), sum(len(choice.tokens) for choice in choices)
    # A prompt counts once. Its first choice to run is the one that didn't find its siblings' work cached.
    cached = sum(choice.cached_tokens for choice in choices[:: plan.n])
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def _event(content: Json) -> bytes:
    return b"data: " + orjson.dumps(content) + b"\n\n"
