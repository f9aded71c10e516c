"""One choice's output so far: its tokens, their labels, and the text that is safe to show."""

import copy

from gateway.text.codec import Codec
from gateway.text.stop import StopMatcher
from gateway.valid_request import ValidRequest
from tidegate.protocol.sampling import Extra, Score


class Choice:
    """All of it lives in the gateway, so a move to another worker disturbs none of it."""

    __slots__ = (
        "_detokenizer",
        "_plan",
        "_starts",
        "_stops",
        "cached_tokens",
        "finish",
        "index",
        "prompt",
        "prompt_scores",
        "scores",
        "stop_reason",
        "text",
        "tokens",
        "version",
    )

    def __init__(self, plan: ValidRequest, codec: Codec, index: int) -> None:
        self.index = index
        self.prompt = index // plan.n
        self.tokens: list[int] = []
        self.scores: list[Score] = []
        self.text: list[str] = []  # the reply takes these away as it shows them
        self.version: str | None = None  # of the last token
        self.finish: str | None = None
        self.stop_reason: str | int | None = None
        self.cached_tokens = 0
        self.prompt_scores: list[Score] | None = None
        self._plan = plan
        self._starts: list[tuple[str, int]] = []
        self._detokenizer = self._stops = None
        if text := plan.text:
            self._detokenizer = codec.detokenizer(
                plan.prompts[self.prompt] if text.continues_prompt else [],
                skip_special_tokens=text.skip_special_tokens,
                keep_tool_markers=text.tool_format is not None,
            )
            self._stops = StopMatcher(text.stop, include=text.include_stop) if text.stop else None

    def relabel(self, version: str) -> None:
        """The tokens from here on were sampled by `version`."""
        self.version = version
        self._starts.append((version, len(self.tokens)))

    def push(self, token: int) -> None:
        """Runs for every token. Sets `finish` if the token completes a stop string."""
        self.tokens.append(token)
        if self._detokenizer and (text := self._detokenizer.push(token)):
            if self._stops:
                self._match(self._stops, text)
            else:
                self.text.append(text)

    def take_prompt_facts(self, extra: Extra) -> None:
        self.cached_tokens = max(self.cached_tokens, extra.get("cached_tokens", 0))
        self.prompt_scores = extra.get("prompt_scores", self.prompt_scores)

    def push_with(self, token: int | None, extra: Extra, eos_token_ids: list[int]) -> None:
        self.take_prompt_facts(extra)
        if score := extra.get("score"):
            self.scores.append(score)
        finish, text = extra.get("finish"), self._plan.text
        if token is not None:
            if finish == "stop" and not (text and text.include_stop):
                self.tokens.append(token)  # a stop token counts, but isn't shown
            else:
                self.push(token)
        if finish and not self.finish:
            if finish == "stop" and token not in eos_token_ids:
                self.stop_reason = token
            self.end(finish)

    def end(self, finish: str) -> None:
        if self._detokenizer and (text := self._detokenizer.flush()):
            if self._stops:
                self._match(self._stops, text)
            else:
                self.text.append(text)
        if self._stops:
            self.text.append(self._stops.flush())
        self.finish = self.finish or finish

    def take_snapshot(self) -> "Choice":
        """A copy that another thread may read, with the text that has not been shown."""
        snapshot = copy.copy(self)
        snapshot.tokens, snapshot.scores, snapshot._starts = (
            self.tokens[:],
            self.scores[:],
            self._starts[:],
        )
        self.text = []
        return snapshot

    def spans(self) -> list[dict[str, str | int]]:
        ends = [start for _, start in self._starts[1:]] + [len(self.tokens)]
        return [
            {"version": v, "start": start, "end": end}
            for (v, start), end in zip(self._starts, ends, strict=False)
        ]

    def _match(self, stops: StopMatcher, text: str) -> None:
        self.text.append(stops.push(text, armed=len(self.tokens) > self._plan.sampling.min_tokens))
        if stops.matched is not None:
            self.finish, self.stop_reason = "stop", stops.matched
