"""What a trainer needs of a call: how it is asked of a worker, and the record that it makes."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import orjson
import xxhash
from starlette.types import Scope

from gateway.api.dialects.choices_reply import finish_reason
from gateway.api.stored.episode_records import Call, Earlier, Episode
from gateway.api.validation.episode import Note
from gateway.api.validation.experts import with_routed_experts
from gateway.dispatch.request import LiveRequest
from gateway.settings import GatewaySettings
from gateway.text.choice import Choice
from gateway.text.events import CallDelta, Delta
from gateway.text.template_samples import Message, tool_call
from gateway.valid_request import ValidRequest
from tidegate.protocol.masks import Mask
from tidegate.protocol.model import ModelCard
from tidegate.runtime.errors import ApiError

_NO_MASK = np.empty(0, np.int32)
_FIRST_ATTEMPT = (b"x-stainless-retry-count", b"0")  # from OpenAI's and Anthropic's SDKs


class Arrival(NamedTuple):
    """How a call came. All but its route is as in `Call`, and tells a retry from a new call."""

    route: str
    began_after: int
    body_digest: str
    is_first_attempt: bool


def arrival_of(scope: Scope, episode: Episode) -> Arrival:
    digest = xxhash.xxh3_128_hexdigest(scope["state"]["body"])
    return Arrival(scope["path"], episode.calls, digest, _FIRST_ATTEMPT in scope["headers"])


def with_what_is_recorded(
    valid: ValidRequest, card: ModelCard, settings: GatewaySettings
) -> ValidRequest:
    """Logprobs, and masks and routed experts where the fleet returns them. Raises ApiError."""
    assert valid.turn_start
    kept_tokens = valid.turn_start.kept_tokens
    sampling = valid.sampling
    drops_tokens = sampling.top_k or sampling.top_p < 1 or sampling.min_p or sampling.grammar
    has_masks = settings.return_sampling_mask and card.logprobs_mode == "processed_logprobs"
    masks = bool(has_masks and drops_tokens and sampling.temperature)
    sampling = replace(sampling, logprobs=sampling.logprobs or 0, masks=masks)
    valid = valid._replace(sampling=sampling)
    if card.routed_experts:
        start = max(0, kept_tokens - 1)  # a row comes with the next token
        valid = with_routed_experts(valid, start, valid.prompt_param, card, settings)
    return valid


def call_of(
    choice: Choice, request: LiveRequest, arrival: Arrival, earlier: Earlier | None
) -> Call:
    """Of a choice that has ended. Raises ApiError."""
    valid = request.output.valid
    card = request.output.model.card
    assert valid.turn_start and choice.logprobs is not None
    transcript, kept_tokens = valid.turn_start
    delta = choice.peek_delta()
    assert delta.finish
    if choice.tokens and not choice.logprobs:
        raise ApiError(500, "the worker gave no logprobs, so the call can't be recorded")
    logprobs = np.full(len(choice.tokens), np.nan, np.float32)
    logprobs[list(choice.logprobs)] = list(choice.logprobs.values())

    echo = transcript.with_reply(_as_message(delta))
    has_end_token = bool(choice.tokens) and choice.tokens[-1] in card.eos_token_ids
    # No template can end a turn that was cut off in a thought or a call. So no key leads to it,
    # and the next call has it rendered like any other message.
    ends_in_text = bool(delta.events and choice.tokens) and isinstance(delta.events[-1], str)
    keys = dict.fromkeys([echo.key, echo.exact_key] if has_end_token or ends_in_text else ())
    ran_out_of_room = not has_end_token and choice.finish_reason != "stop"
    note = Note(ran_out_of_room, request.timeline.last_decoder, echo.thoughts)
    return Call(
        keys=list(keys),
        parent=earlier.name if earlier and kept_tokens else None,
        began_after=arrival.began_after,
        body_digest=arrival.body_digest,
        is_first_attempt=arrival.is_first_attempt,
        prompt=np.array(valid.prompts[0][kept_tokens:], np.int32),
        output=np.array(choice.tokens, np.int32),
        logprobs=logprobs,
        spans=delta.finish.spans,
        facts=_facts(delta, request, arrival.route),
        note=orjson.dumps(tuple(note)),
        masks=_masks(choice, delta) if valid.sampling.masks else None,
        routed_experts=None if choice.routed_experts is None else choice.routed_experts.rows(),
    )


def _facts(delta: Delta, request: LiveRequest, route: str) -> dict[str, Any]:
    valid = request.output.valid
    assert valid.turn_start and delta.finish
    facts: dict[str, Any] = {
        "id": request.ids[-1],
        "route": route,
        "model": valid.adapter or request.output.model.card.name,
        "finish_reason": finish_reason(delta),
        "stop_reason": delta.finish.stop_reason,
    }
    if valid.n > 1:
        facts["choice"] = delta.index
    images = valid.images[0] if valid.images else ()
    if new_images := [image for image in images if image.start >= valid.turn_start.kept_tokens]:
        facts["images"] = [
            {"digest": image.digest, "start": image.start, "end": image.end} for image in new_images
        ]
    return facts


def _as_message(delta: Delta) -> Message:
    """As a faithful agent would send it back."""
    names = []
    arguments: list[list[str]] = []
    for piece in delta.events:
        if isinstance(piece, CallDelta):
            if piece.name is not None:
                names.append(piece.name)
                arguments.append([])
            arguments[-1].append(piece.arguments)
    texts = map("".join, arguments)
    calls = [tool_call("", name, text) for name, text in zip(names, texts, strict=True)]
    return {"content": delta.text, "reasoning_content": delta.reasoning, "tool_calls": calls}


def _masks(choice: Choice, delta: Delta) -> list[Mask]:
    """A token that the gateway wrote was drawn from none."""
    by_position = dict(zip(choice.logprobs or (), delta.masks, strict=True))
    return [by_position.get(position, _NO_MASK) for position in range(len(choice.tokens))]
