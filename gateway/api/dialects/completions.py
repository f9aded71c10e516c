"""The reply of /v1/completions."""

import functools
from itertools import accumulate
from typing import Any

from gateway.api.reply import Json, Reply
from gateway.dispatch.choice import Choice
from tidegate.protocol.sampling import Score

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class CompletionReply(Reply):
    job = "completion"
    id_prefix = "cmpl-"

    @functools.cached_property
    def _offsets(self) -> dict[int, int]:
        return {}

    def envelope(self, version: str, streaming: bool) -> Json:
        return {
            "id": self.id,
            "object": "text_completion",
            "created": self.created,
            "model": self.model_name,
            "system_fingerprint": version,
        }

    def render(self, choice: Choice, text: Any, start: int, first: bool) -> Json | None:
        options, prompt = self.options, self.plan.prompts[choice.prompt]
        tokens = choice.tokens[start:]
        if first and options.echo:
            text = options.echo[choice.prompt] + text
        entry: Json = {
            "index": choice.index,
            "text": text,
            "logprobs": None,
            "finish_reason": choice.finish,
        }
        if self.plan.sampling.logprobs is not None:
            if first and options.echo and choice.prompt_scores is not None:
                entry["logprobs"] = self._logprobs(
                    choice, prompt + tokens, [None, *choice.prompt_scores, *choice.scores]
                )
            else:
                entry["logprobs"] = self._logprobs(choice, tokens, [*choice.scores[start:]])
        if options.token_ids:
            entry["token_ids"] = tokens
            if first:
                entry["prompt_token_ids"] = prompt
        if first and options.prompt_logprobs is not None:
            entry["prompt_logprobs"] = self.prompt_logprobs(choice)
        return (
            entry
            if first or text or choice.finish or entry["logprobs"] or options.token_ids
            else None
        )

    def _logprobs(self, choice: Choice, tokens: list[int], scores: list[Score | None]) -> Json:
        # A character that spans tokens counts where it begins.
        lengths = (
            len(self.codec.token_bytes(token).translate(None, _CONTINUATION_BYTES))
            for token in tokens
        )
        *offsets, self._offsets[choice.index] = accumulate(
            lengths, initial=self._offsets.get(choice.index, 0)
        )
        return {
            "tokens": list(map(self.token_name, tokens)),
            "token_logprobs": [score and score[0] for score in scores],
            "top_logprobs": [
                score and self._top(token, score)
                for token, score in zip(tokens, scores, strict=True)
            ],
            "text_offset": offsets,
        }

    def _top(self, token: int, score: Score) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Where two read alike, the likelier keeps the name."""
        top: dict[str, float] = {}
        for id, logprob in [*score[2][: self.plan.sampling.logprobs], (token, score[0])]:
            top.setdefault(self.token_name(id), logprob)
        return top
