"""`python -m loadtest.chaos`: exits 1 if the fleet breaks a promise."""

import argparse
import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import uvloop

from loadtest.chaos import check_fleet, report, timeline
from loadtest.chaos.check_streams import check_streams
from loadtest.chaos.history import History
from loadtest.chaos.rounds import Goal, Rounds
from loadtest.chaos.sabotage import SABOTAGES
from loadtest.chaos.stack import Stack
from tidegate.runtime.settings import count, number, seconds


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m loadtest.chaos",
        description="Load a fleet on loopback, inject faults, and check every promise.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--seed",
        type=int,
        default=1,
        help="fixes the requests and the order of faults, but not timing",
    )
    add("--requests", type=count, default=10_000, help="rounds go on until this many were accepted")
    add("--faults", type=count, default=50, help="and until this many faults were injected")
    add("--clients", type=count, default=64, help="clients at once")
    add("--rest", type=seconds, default=2.0, help="most seconds between two control faults")
    add("--lease", type=number(float, 0.5), default=2.0, help="the fleet's lease, in seconds")
    add("--max-seconds", type=count, default=900, help="the run fails if it takes longer")
    add("--only", nargs="+", default=(), metavar="FAULT", help="inject only these kinds")
    add(
        "--sabotage",
        choices=SABOTAGES,
        help="break the gateways on purpose; the run must then fail",
    )
    add(
        "--out",
        type=Path,
        default=Path("out/chaos"),
        help="folder for the picture, the report and logs",
    )
    return parser


def main() -> int:
    parser = _parser()
    flags = parser.parse_args()
    for program in ("redis-server", "haproxy"):
        if not shutil.which(program):
            parser.error(f"{program} is not on PATH")
    goal = Goal(
        flags.seed,
        flags.requests,
        flags.faults,
        flags.clients,
        flags.rest,
        flags.max_seconds,
        tuple(flags.only),
    )
    flags.out.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=flags.out)).resolve()
    # So that being terminated still ends the fleet's processes.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    stack, history = Stack(folder, flags.lease, flags.sabotage), History()
    try:
        rounds = Rounds(stack, history, goal)
        if unknown := set(goal.only) - set(rounds.kinds):
            parser.error(
                f"--only: no such fault: {', '.join(unknown)}; there are {', '.join(rounds.kinds)}"
            )
        stack.start()
        uvloop.run(rounds.run())
    finally:
        stack.close()

    moves = check_fleet.moves_by_request(stack)
    breaches = [
        *history.breaches,
        *check_streams(history, moves),
        *check_fleet.check_readiness(
            history, check_fleet.periods_without_redis(stack, history), stack.lease
        ),
        *check_fleet.check_logs(stack),
    ]
    summary = report.summarise(history, moves, breaches)
    (flags.out / "report.json").write_text(json.dumps(summary, indent=2) + "\n")
    size = (
        f"{history.accepted():,} requests, {len(history.faults)} faults, {len(breaches):,} breaches"
    )
    timeline.draw(
        history, rounds.kinds, f"Chaos run, seed {goal.seed}: {size}", flags.out / "timeline.png"
    )
    print(
        f"timeline.png and report.json are in {flags.out}, and the logs in {flags.out / folder.name}"
    )
    report.show(summary)
    return 1 if breaches else 0


if __name__ == "__main__":
    sys.exit(main())
