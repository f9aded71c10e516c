"""The messages on a link between one gateway and one worker.

Up, `POST /links/{id}` answers with an endless body of JSON arrays, one per line:

    ["intent", Intent]                      first, and whenever the worker learns a newer one
    ["beat", Report, choices held]          on every heartbeat and every change
    ["accepted", key]                       a Submit was admitted whole...
    ["refused", key, Refusal]               ...or not at all
    ["step", generation, version, outputs]  each output is [choice key, token] or [choice key, token, Extra]
    ["end", choice key, reason]             a choice ended between steps
    ["warm", marks]                         another gateway's prompt entered the prefix cache

Down, `POST /links/{id}/commands` carries `{"number", "intent", "commands"}`, one call at a time.
A command is `["submit", Submit]`, `["abort", choice keys]`, or `["stop", choice keys]` for choices that
have met a stop string. A repeated number is ignored, so a retry is harmless, and a call without
commands is the gateway's heartbeat. `["source", [choice keys, URL, generation]]` lets choices that were
submitted to take a hand-off go on: they pull their prompt's KV from the URL, or compute it if that is
null or the KV is of other weights.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from tidegate.protocol.sampling import Sampling


@dataclass(frozen=True, slots=True)
class ChoiceStart:
    """One choice of a Submit. With `output`, it is "continue this sequence"."""

    key: int
    prompt: int  # index into Submit.prompts
    choice: int  # which of the prompt's n choices; it selects the random numbers
    output: list[int]


@dataclass(frozen=True, slots=True)
class Submit:
    """A request's unfinished choices, admitted all or none."""

    key: int
    prompts: list[list[int]]
    choices: list[ChoiceStart]
    sampling: Sampling
    priority: int = 0
    cache_salt: str = ""
    # True once any worker has accepted the request: a pause then holds it instead of refusing it.
    continuation: bool = False
    # The generation that sampled its last token; older weights must not continue it.
    generation: int = 0
    # The prompt's prefix hashes, which the worker passes on to other gateways for their routing.
    marks: list[int] = field(default_factory=list)
    # "give" computes the prompt and retains its blocks. "take" waits for a "source" command.
    handoff: Literal["give", "take"] | None = None

    @classmethod
    def from_wire(cls, fields: dict[str, Any]) -> "Submit":
        choices = [ChoiceStart(**choice) for choice in fields["choices"]]
        return cls(**{**fields, "choices": choices, "sampling": Sampling(**fields["sampling"])})
