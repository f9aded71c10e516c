"""All that a run has seen. Times are seconds since it began."""

import math
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

Json = dict[str, Any]
Route = Literal["generate", "completions", "chat"]
Ending = Literal[
    "complete",
    "hung up",  # the client left, as it had planned to
    "refused",  # with a 503
    "interrupted",  # by the error which says that a pause or an abort ended it
    "no adapter",  # by the error which says that its adapter is not loaded
    "cut",  # the connection broke, which a client notices
    "quiet",  # the stream ended cleanly without [DONE], which a client may not notice
    "error",
    "stuck",  # the client gave up waiting
]


@dataclass(slots=True)
class Period:
    began: float
    ended: float = math.inf

    def overlaps(self, other: "Period") -> bool:
        return self.began <= other.ended and other.began <= self.ended

    def contains(self, other: "Period") -> bool:
        return self.began <= other.began and other.ended <= self.ended

    def __str__(self) -> str:
        return f"{self.began:.2f} to {self.ended:.2f} s"


@dataclass(frozen=True, slots=True)
class Request:
    """What a client asks for."""

    route: Route
    prompt: tuple[int, ...]
    max_tokens: int
    seed: int = 0  # 0 is greedy
    n: int = 1
    stream: bool = True
    stop: str | None = None
    hang_up_after: float | None = None  # in seconds
    trainer: bool = False  # a trainer uses HAProxy's listener that ignores readiness
    text_only: bool = False  # it asks for no token ids or spans, so it must get no partial output
    adapter: str | None = None


@dataclass(slots=True)
class Output:
    """One choice, as its client saw it."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # if they were asked for
    text: str = ""
    # Each token's weight version, from the system_fingerprint of its chunk.
    labels: list[str] = field(default_factory=list)
    finishes: list[str] = field(default_factory=list)
    spans: list[Json] | None = None
    chunks_after_finish: int = 0


@dataclass(slots=True)
class Exchange:
    """A request, and what came back."""

    id: str
    request: Request
    period: Period
    prompt: tuple[int, ...]  # after the chat template
    outputs: list[Output]
    status: int | None = None
    gateway: str | None = None
    ending: Ending | None = None
    detail: str = ""
    usage: Json | None = None
    must_abort: bool = False  # an abort that named it has returned
    must_miss_cache: bool = False  # only older weights have seen its prompt
    # From its gateway's log, which has nothing on the requests that a killed process held.
    moves: int = 0  # how often it changed workers
    requeues: int = 0  # and how often it changed queues, before it had started
    child: int | None = None  # the index of the gateway's process that served it


@dataclass(slots=True)
class Fault:
    kind: str
    period: Period
    target: str = ""
    recovered_at: float = math.inf  # when its victim, or the replacement, was back
    child: int | None = None  # the victim's index, if it was one of the target's children

    def felt(self, lease: float) -> Period:
        """A gateway may take a lease to hear that it is over, and a replacement longer to start."""
        return Period(self.period.began, max(self.period.ended + lease, self.recovered_at))


@dataclass(slots=True)
class WeightVersion:
    checkpoint: Path | None  # None for the boot weights
    may_serve: bool = True  # False if its update is meant to fail or to be cancelled
    committed_by: float = math.inf  # when the call that committed it returned
    keeps_kv: bool = False  # choices that run at its commit may go on from older weights' KV


@dataclass(slots=True)
class AdapterVersion(WeightVersion):
    """Its `checkpoint` is a folder of PEFT's."""

    name: str = ""


@dataclass(slots=True)
class Absence:
    """An adapter is unloaded, until it is loaded again."""

    name: str
    possible: Period  # from the call that unloads it until the next load has returned
    certain: Period | None = None  # between those two calls

    def end_certainty(self, now: float) -> None:
        if self.certain:
            self.certain.ended = min(self.certain.ended, now)


@dataclass(frozen=True, slots=True)
class Probe:
    """One look at a gateway's /ready, or at the ready key."""

    source: str
    period: Period
    ready: bool | None  # None if there was no answer


class Breach(NamedTuple):
    promise: str
    detail: str


def _boot_versions() -> dict[str, WeightVersion]:
    return {"default": WeightVersion(checkpoint=None)}


@dataclass
class History:
    exchanges: list[Exchange] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    # By label, in the order in which they were offered to the fleet.
    versions: dict[str, WeightVersion] = field(default_factory=_boot_versions)
    adapters: dict[str, AdapterVersion] = field(default_factory=dict)  # likewise
    adapter_names: list[str] = field(default_factory=list)  # each has been loaded at some time
    absences: list[Absence] = field(default_factory=list)
    # Periods throughout which a pause or an update was certainly in force, by its description.
    unready_periods: dict[str, Period] = field(default_factory=dict)
    # Periods in which any request may be aborted.
    abort_periods: list[Period] = field(default_factory=list)
    audits: list[Period] = field(default_factory=list)
    # Each process's memory in MiB, at every audit of its life.
    memory: dict[str, list[float]] = field(default_factory=dict)
    # When the run's own process stood still. Its proxies then cut the fleet off from Redis.
    own_stalls: list[Period] = field(default_factory=list)
    failed_pushes: list[str] = field(default_factory=list)
    # How the hostile caller's requests ended: by a status, "hung up" or "cut".
    hostile_endings: Counter[str] = field(default_factory=Counter)
    # How many tokens the clients received in each tenth of a second.
    arrivals: Counter[int] = field(default_factory=Counter)
    # When Redis first showed each new weight version, and its label.
    fleet_versions: list[tuple[float, str]] = field(default_factory=list)
    # The breaches that were noticed during the run. The checks find the rest afterwards.
    breaches: list[Breach] = field(default_factory=list)
    _origin: float = field(default_factory=time.monotonic)
    _wall_origin: float = field(default_factory=time.time)

    def now(self) -> float:
        return time.monotonic() - self._origin

    def from_wall_clock(self, timestamp: float) -> float:
        return timestamp - self._wall_origin

    def breach(self, promise: str, detail: str) -> None:
        self.breaches.append(Breach(promise, f"at {self.now():.2f} s, {detail}"))

    def accepted(self) -> int:
        return sum(exchange.status == 200 for exchange in self.exchanges)

    def duration(self) -> float:
        return max(probe.period.ended for probe in self.probes)

    def servable_versions(self) -> dict[str, WeightVersion]:
        return {label: version for label, version in self.versions.items() if version.may_serve}

    def versions_of(self, adapter: str | None) -> dict[str, WeightVersion]:
        return {label: each for label, each in self.adapters.items() if each.name == adapter}

    def faults_of(self, kind: str, target: str | None) -> list[Fault]:
        return [fault for fault in self.faults if fault.kind == kind and fault.target == target]
