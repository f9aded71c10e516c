"""A request's presence on one worker: its submit, its keys on the link, and its abort.

Each attempt has fresh keys, so whatever an earlier attempt still sends is dropped. Closing is
synchronous, so no cancellation can come between a request's end and its abort.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from gateway.dispatch import routing
from gateway.dispatch.link import LinkListener, WorkerLink
from gateway.dispatch.output import RequestOutput
from gateway.text.choice import Choice
from gateway.valid_request import ValidRequest
from tidegate.protocol.commands import ChoiceStart, HandOff, Submit
from tidegate.protocol.messages import Refusal, Step
from tidegate.protocol.sampling import EndReason, Extra

_new_key = itertools.count(1).__next__

# A decode worker computes a prompt's last block itself.
_BLOCK_TOKENS = 16


def can_hand_off(request: ValidRequest) -> bool:
    has_full_block = len(request.prompts) == 1 and len(request.prompts[0]) > _BLOCK_TOKENS
    return has_full_block and request.sampling.max_tokens > 0


@dataclass(slots=True)
class Origin:
    """A request as it stands when it is sent to a worker."""

    request: ValidRequest
    choices: list[Choice]
    output: RequestOutput
    accepted: bool
    no_requeue: bool

    def as_submit(
        self, starts: list[ChoiceStart], handoff: Literal["give", "take"] | None
    ) -> Submit:
        request = self.request
        sampling = request.sampling
        if handoff == "give":
            sampling = replace(sampling, max_tokens=0, masks=False, logprob_token_ids=[])
        return Submit(
            key=_new_key(),
            prompts=request.prompts,
            choices=starts,
            sampling=sampling,
            priority=request.priority,
            cache_salt=request.cache_salt,
            continuation=self.accepted,
            generation=max(choice.generation for choice in self.choices) if self.accepted else 0,
            prefix_hashes=[prefix.hash for prefix in request.prefixes],
            handoff=handoff,
            caller=request.caller,
            no_requeue=self.no_requeue,
        )


class RemoteDecode:
    """A request's open choices on a decode worker. Their tokens go straight to its output."""

    def __init__(
        self, listener: LinkListener, links: list[WorkerLink], origin: Origin, awaits_handoff: bool
    ) -> None:
        request = origin.request
        self.link = routing.choose(links, request.prefixes)
        self._keys = {choice: _new_key() for choice in origin.choices if not choice.finish_reason}
        first_prompt = origin.choices[0].prompt
        starts = []
        for choice, key in self._keys.items():
            # With a seed, a prompt gets the same output in a list as alone. Without one, equal
            # prompts in a list get different outputs.
            number = choice.index % request.n if request.seeded else choice.index
            starts.append(ChoiceStart(key, choice.prompt - first_prompt, number, choice.tokens[:]))
        submit = origin.as_submit(starts, "take" if awaits_handoff else None)
        self._submit_key = submit.key
        self.link.submit(submit, listener, origin.output, list(self._keys))

    def send_handoff(self, prefill: "RemotePrefill | None") -> None:
        keys = list(self._keys.values())
        if prefill:
            self.link.send(HandOff(keys, prefill.blocks_url, prefill.generation))
        else:
            self.link.send(HandOff(keys, None, 0))

    def finish(self, choice: Choice, *, tell_worker: bool) -> None:
        self.link.end_choices([self._keys.pop(choice)], "stop" if tell_worker else None)

    def close(self) -> None:
        self.link.withdraw(self._submit_key, list(self._keys.values()))


class PrefillListener(Protocol):
    def on_prefill_accepted(self, epoch: int) -> None: ...
    def on_prefill_refused(self, worker: str, refusal: Refusal) -> None: ...
    def on_prefill_ended(self, worker: str, seconds: float | None = None) -> None: ...


class RemotePrefill:
    """A request's prompt on a prefill worker, until a decode worker has its KV.

    If anything goes wrong, `blocks_url` is None and the decode worker computes the prompt itself.
    """

    def __init__(self, listener: PrefillListener, links: list[WorkerLink], origin: Origin) -> None:
        self.link = routing.choose(links, origin.request.prefixes)
        self.blocks_url: str | None = None
        self.generation = 0  # of the weights that computed its blocks
        self._listener = listener
        self._output = origin.output
        self._choice_key = _new_key()
        submit = origin.as_submit([ChoiceStart(self._choice_key, 0, 0, [])], "give")
        self._submit_key = submit.key
        self.link.submit(submit, self, self, origin.choices[:1])

    def close(self) -> None:
        self.link.withdraw(self._submit_key, [self._choice_key])

    # From the link

    def on_accepted(self) -> None:
        self._listener.on_prefill_accepted(self.link.epoch)

    def on_refused(self, refusal: Refusal) -> None:
        self.close()
        self._listener.on_prefill_refused(self.link.id, refusal)

    def on_output(self, choice: Choice, step: Step, token: int | None, extra: Extra | None) -> None:
        if not extra or "error" in extra:
            self.on_lost()
            return
        if not self._output.accepts_weights(step.generation, step.version):
            return
        self._output.on_prompt_computed(step, extra)
        self.blocks_url = self.link.blocks_url(self._choice_key)
        self.generation = step.generation
        self._listener.on_prefill_ended(self.link.id, extra.get("prefill_seconds"))

    def on_end(self, choice: Choice, reason: EndReason) -> None:
        """Its blocks have been pulled or dropped, or a pause has aborted it."""
        self.close()
        if reason == "abort":
            self._output.on_paused()
        else:
            self._listener.on_prefill_ended(self.link.id)

    def on_lost(self) -> None:
        self.blocks_url = None
        self.close()
        self._listener.on_prefill_ended(self.link.id)

    def on_malformed(self, cause: str) -> None:
        self.on_lost()

    def flush(self) -> None:
        """It has no output for the client."""
