"""The reply of SGLang's /generate: for each choice, its text and a `meta_info`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import repeat

import numpy as np

from gateway.api.dialect import Json, Reply, ReplyContext, data_event
from gateway.api.dialects.expert_forms import in_form
from gateway.text.choice import Choice
from gateway.text.events import Delta
from gateway.text.lazy_json import LazyList, encode
from tidegate.protocol.masks import Mask, encode_mask
from tidegate.protocol.sampling import Score

Row = tuple[float | None, int, str | None]  # a logprob, its token, and perhaps that token's text


@dataclass(frozen=True, slots=True)
class Shown:
    as_list: bool
    alternatives: int | None  # None shows no logprobs
    prompt_scores_from: int
    token_texts: bool
    masks: bool
    scores_whole_masks: bool  # rather than the sampled token alone
    flat_masks: bool


@dataclass(slots=True)
class _Output:
    """A choice's so far, since each event of a stream repeats it all."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)


class SglangReply(Reply):
    def __init__(self, shown: Shown, context: ReplyContext) -> None:
        super().__init__(context)
        self._shown = shown
        self._outputs: dict[int, _Output] = {}  # by choice

    def as_json(self, choices: list[Choice]) -> LazyList | Json:
        entries = (self._entry(choice.take_delta()) for choice in choices)
        return LazyList(entries, items_per_piece=1) if self._shown.as_list else next(entries)

    def events_of(self, delta: Delta) -> bytes:
        entry = self._entry(delta)
        if self._shown.as_list:
            entry["index"] = delta.index
        return data_event(encode(entry))

    def _entry(self, delta: Delta) -> Json:
        output = self._outputs.setdefault(delta.index, _Output())
        output.text += delta.text
        output.tokens += delta.tokens
        suffix = f"_{delta.index}" if self._shown.as_list else ""
        info: Json = {
            "id": self.context.id + suffix,
            "finish_reason": _finish_reason(delta, output.tokens),
            "prompt_tokens": len(self.request.prompts[delta.prompt]),
            "completion_tokens": len(output.tokens),
            "cached_tokens": delta.cached_tokens,
            "weight_version": delta.version,
        }
        if self.context.is_split:
            info["model"] = self.context.model_name
        if delta.base_version is not None:
            info["base_version"] = delta.base_version
        if delta.finish:
            info["weight_versions"] = delta.finish.spans
            if self.request.expert_form:
                info["routed_experts"] = in_form("sglang", delta.finish)
        if self._shown.alternatives is not None:
            info |= self._logprobs(delta)
        info |= self._masks(delta)
        return {"text": output.text, "output_ids": output.tokens, "meta_info": info}

    def _logprobs(self, delta: Delta) -> Json:
        prompt = self.request.prompts[delta.prompt]
        # Nothing precedes the first token, so it has no score. Unless asked, the last has none.
        tokens = prompt[-1:]
        scores: list[Score | None] = [None]
        if delta.prompt_scores is not None:
            start = self._shown.prompt_scores_from
            tokens = prompt[start:]
            scores = [None, *delta.prompt_scores][start:]
        info = {
            "input_token_logprobs": LazyList(map(self._row, tokens, scores)),
            "output_token_logprobs": LazyList(map(self._row, delta.tokens, delta.scores())),
        }
        if self._shown.alternatives:
            info["input_top_logprobs"] = self._top_rows(scores)
            info["output_top_logprobs"] = self._top_rows(delta.scores())
        return info

    def _row(self, token: int, score: Score | None) -> Row:
        return (score[0] if score else None, token, self._text_of(token))

    def _top_rows(self, scores: Iterable[Score | None]) -> LazyList:
        return LazyList(score and self._alternatives(score) for score in scores)

    def _alternatives(self, score: Score) -> list[Row]:
        alternatives = score[2][: self._shown.alternatives]
        return [(logprob, token, self._text_of(token)) for token, logprob in alternatives]

    def _text_of(self, token: int) -> str | None:
        return self.codec.token_text(token) if self._shown.token_texts else None

    def _masks(self, delta: Delta) -> Json:
        info: Json = {}
        if self._shown.masks:
            masks, logprobs = self._masks_and_logprobs(delta)
            info["output_token_sampling_mask"] = LazyList(masks, items_per_piece=1)
            info["output_token_sampling_logprobs"] = LazyList(logprobs)
            info["output_token_sampling_mask_length"] = len(delta.tokens)
        if self._shown.flat_masks:
            info["top_p_token_ids"] = encode_mask(
                np.concatenate(delta.masks) if delta.masks else []
            )
            info["top_p_token_offsets"] = encode_mask(np.cumsum([0, *map(len, delta.masks)]))
        return info

    def _masks_and_logprobs(self, delta: Delta) -> tuple[Iterator[list[int]], Iterator[object]]:
        whole = self._shown.scores_whole_masks
        if not self.request.sampling.temperature:  # a greedy token is certain
            masks = ([token] for token in delta.tokens)
            return masks, repeat([0.0] if whole else 0.0, len(delta.tokens))
        masks = (mask.tolist() for mask in delta.masks)
        if whole:
            return masks, map(_logprobs_of_mask, delta.masks, delta.scores())
        return masks, (logprob for logprob, _, _ in delta.scores())


def _logprobs_of_mask(mask: Mask, score: Score) -> list[float]:
    """The score has the top k. A mask has more only where they tie with the last of those."""
    _, _, alternatives = score
    _, last = alternatives[-1]
    by_token = dict(alternatives)
    return [by_token.get(token, last) for token in mask.tolist()]


def _finish_reason(delta: Delta, tokens: list[int]) -> Json | None:
    finish = delta.finish
    if not finish:
        return None
    if finish.reason == "length":
        return {"type": "length", "length": len(tokens)}
    if finish.reason == "stop":
        is_end_token = finish.stop_reason is None and tokens
        return {"type": "stop", "matched": tokens[-1] if is_end_token else finish.stop_reason}
    return {"type": "abort", "message": "the request was aborted"}
