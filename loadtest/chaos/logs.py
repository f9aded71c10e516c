"""What the servers' logs say, once the fleet has stopped."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from loadtest.chaos.history import History, Json, Period
from loadtest.chaos.hostile import HOSTILE_ID
from loadtest.chaos.stack import GATEWAYS, Stack
from loadtest.harness.processes import Process

_RESTART_PREFIX = "restarting gateway-"
_REDIS_LOSSES = ("Redis is unreachable", "Redis is unusable")


@dataclass(slots=True)
class Life:
    """One process's part of a log. The children of a gateway with --processes share theirs."""

    ended_at: float  # by the wall clock
    records: list[Json] = field(default_factory=list)
    was_restarted: bool = False  # by its supervisor

    def events(self, *names: str) -> list[Json]:
        return [record for record in self.records if record["event"] in names]


def lives_of(server: Process) -> list[Life]:
    log_ended_at = server.log.stat().st_mtime
    ended = []
    current: dict[int | None, Life] = {}  # by the child's index
    for record in server.records():
        if record["event"].startswith(_RESTART_PREFIX):
            index = int(record["event"].removeprefix(_RESTART_PREFIX))
            records = current.pop(index).records if index in current else []
            ended.append(Life(record["time"], records, was_restarted=True))
        else:
            life = current.setdefault(record.get("process_index"), Life(log_ended_at))
            life.records.append(record)
    return [*ended, *current.values()]


def complete_exchanges(stack: Stack, history: History) -> None:
    """Add to each exchange what only its gateway knew."""
    exchanges = {exchange.id: exchange for exchange in history.exchanges}
    for _, server in stack.launched:
        for record in server.events("request"):
            if record["request_id"] == HOSTILE_ID:
                continue
            exchange = exchanges[record["request_id"]]
            exchange.moves = record["moves"]
            exchange.requeues = record["requeues"]
            exchange.child = record.get("process_index")


def periods_without_redis(stack: Stack, history: History) -> dict[str, list[Period]]:
    """When each gateway, or any of its children, could not reach Redis."""
    periods: dict[str, list[Period]] = {name: [] for name in GATEWAYS}
    for name, server in stack.launched:
        if name in GATEWAYS:
            for life in lives_of(server):
                periods[name] += redis_outages(life, history)
    return periods


def redis_outages(life: Life, history: History) -> Iterator[Period]:
    recoveries = [record["time"] for record in life.events("Redis is reachable again")]
    for loss in life.events(*_REDIS_LOSSES):
        later = [recovered_at for recovered_at in recoveries if recovered_at >= loss["time"]]
        # A process may end before Redis is back.
        until = later[0] if later else life.ended_at
        yield Period(history.from_wall_clock(loss["time"]), history.from_wall_clock(until))
