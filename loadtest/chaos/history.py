"""All that a run has seen. Times are seconds since it began."""

import math
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Json = dict[str, Any]
Route = Literal["generate", "completions", "chat"]
# `cut` is a broken connection, which a client notices; `quiet` is a clean end without [DONE].
Ending = Literal["complete", "hung up", "refused", "cut", "quiet", "error", "stuck"]


@dataclass(slots=True)
class Period:
    began: float
    ended: float = math.inf

    def overlaps(self, other: "Period") -> bool:
        return self.began <= other.ended and other.began <= self.ended

    def contains(self, other: "Period") -> bool:
        return self.began <= other.began and other.ended <= self.ended


@dataclass(frozen=True, slots=True)
class Order:
    """What a client asks for."""

    route: Route
    prompt: tuple[int, ...]
    max_tokens: int
    seed: int = 0  # 0 is greedy
    n: int = 1
    stream: bool = True
    stop: str | None = None
    patience: float | None = None  # seconds until it hangs up
    trainer: bool = False  # uses the listener that ignores readiness


@dataclass(slots=True)
class Output:
    """One choice, as its client saw it."""

    tokens: list[int] = field(default_factory=list)
    text: str = ""
    labels: list[str] = field(
        default_factory=list
    )  # by token, from each chunk's system_fingerprint
    finishes: list[str] = field(default_factory=list)
    spans: list[Json] | None = None
    chunks_after_finish: int = 0


@dataclass(slots=True)
class Exchange:
    id: str
    order: Order
    period: Period
    prompt: tuple[int, ...]  # after the chat template
    outputs: list[Output]
    status: int | None = None
    gateway: str | None = None
    ending: Ending | None = None
    detail: str = ""
    usage: Json | None = None
    must_abort: bool = False  # an abort that named it has returned
    must_be_cold: bool = False  # only older weights have seen its prompt


@dataclass(slots=True)
class Fault:
    kind: str
    period: Period
    target: str = ""


@dataclass(slots=True)
class Version:
    checkpoint: Path | None  # None for the boot weights
    may_serve: bool = True
    committed_by: float = math.inf  # when the call that committed it returned


@dataclass(frozen=True, slots=True)
class Probe:
    """One look at a gateway's /ready, or at the ready key. `ready` is None without an answer."""

    source: str
    period: Period
    ready: bool | None


@dataclass(frozen=True, slots=True)
class Breach:
    promise: str
    detail: str


@dataclass
class History:
    exchanges: list[Exchange] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    # In the order in which they were offered.
    versions: dict[str, Version] = field(default_factory=lambda: {"default": Version(None)})
    # Periods throughout which a pause or an update was certainly in force, by what shows it.
    holds: dict[str, Period] = field(default_factory=dict)
    # Periods in which any request may be aborted.
    abort_periods: list[Period] = field(default_factory=list)
    audits: list[Period] = field(default_factory=list)
    # Tokens received, by tenth of a second.
    arrivals: Counter[int] = field(default_factory=Counter)
    fleet_versions: list[tuple[float, str]] = field(default_factory=list)
    # Those that are plain as they happen. The checks add the rest.
    breaches: list[Breach] = field(default_factory=list)
    _origin: float = field(default_factory=time.monotonic)
    _wall_origin: float = field(default_factory=time.time)

    def now(self) -> float:
        return time.monotonic() - self._origin

    def from_wall(self, stamp: float) -> float:
        return stamp - self._wall_origin

    def breach(self, promise: str, detail: str) -> None:
        self.breaches.append(Breach(promise, f"at {self.now():.2f} s, {detail}"))

    def accepted(self) -> int:
        return sum(exchange.status == 200 for exchange in self.exchanges)
