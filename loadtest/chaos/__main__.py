"""`python -m loadtest.chaos`: exits 1 if the fleet breaks a promise."""

import argparse
import json
import shutil
import signal
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import uvloop

from loadtest.chaos import check_fleet, report, timeline
from loadtest.chaos.check_refusals import check_refusals
from loadtest.chaos.check_streams import check_streams
from loadtest.chaos.history import Breach, History
from loadtest.chaos.rounds import Rounds, RunSettings
from loadtest.chaos.sabotage import SABOTAGES
from loadtest.chaos.stack import NAMES, Stack
from loadtest.harness.versions import UnknownCommit, install_commit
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
    other_code = parser.add_mutually_exclusive_group()
    other_code.add_argument(
        "--sabotage",
        choices=SABOTAGES,
        help="break the gateways on purpose; the run must then fail",
    )
    other_code.add_argument("--baseline", metavar="COMMIT", help="run this commit's processes")
    add(
        "--baseline-for",
        nargs="+",
        choices=NAMES,
        default=NAMES,
        metavar="NAME",
        help="the processes that run --baseline; the others run this checkout",
    )
    add(
        "--out",
        type=Path,
        default=Path("out/chaos"),
        help="folder for the picture, the report and logs",
    )
    return parser


def _interrupt(signal_number: int, frame: object) -> None:
    signal.raise_signal(signal.SIGINT)


def _all_breaches(stack: Stack, history: History, moves: Mapping[str, int]) -> list[Breach]:
    without_redis = check_fleet.periods_without_redis(stack, history)
    return [
        *history.breaches,
        *check_streams(history, moves),
        *check_refusals(history, stack.lease),
        *check_fleet.check_readiness(history, without_redis, stack.lease),
        *check_fleet.check_logs(stack),
    ]


def main() -> int:
    parser = _parser()
    flags = parser.parse_args()
    for program in ("redis-server", "haproxy"):
        if not shutil.which(program):
            parser.error(f"{program} is not on PATH")
    settings = RunSettings(
        seed=flags.seed,
        requests=flags.requests,
        faults=flags.faults,
        clients=flags.clients,
        rest=flags.rest,
        max_seconds=flags.max_seconds,
        only=tuple(flags.only),
    )
    flags.out.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=flags.out)).resolve()

    versions = {}
    if flags.baseline:
        try:
            baseline = install_commit(flags.baseline, folder)
        except UnknownCommit:
            parser.error(f"--baseline: this clone has no commit {flags.baseline!r}")
        versions = dict.fromkeys(flags.baseline_for, baseline)

    # SIGTERM would end this process at once and leave the fleet running, so it acts as Ctrl-C.
    signal.signal(signal.SIGTERM, _interrupt)
    stack = Stack(folder, flags.lease, flags.sabotage, versions)
    history = History()
    try:
        rounds = Rounds(stack, history, settings)
        unknown = set(settings.only) - set(rounds.kinds)
        if unknown:
            known = ", ".join(rounds.kinds)
            parser.error(f"--only: no such fault: {', '.join(unknown)}; there are {known}")
        stack.start()
        uvloop.run(rounds.run())
    finally:
        stack.close()

    moves = check_fleet.moves_by_request(stack)
    breaches = _all_breaches(stack, history, moves)
    summary = report.summarise(history, moves, breaches)
    (flags.out / "report.json").write_text(json.dumps(summary, indent=2) + "\n")
    title = (
        f"Chaos run, seed {settings.seed}: {history.accepted():,} requests, "
        f"{len(history.faults)} faults, {len(breaches):,} breaches"
    )
    timeline.draw(history, rounds.kinds, title, flags.out / "timeline.png")
    logs = flags.out / folder.name
    print(f"timeline.png and report.json are in {flags.out}, and the logs in {logs}")
    report.show(summary)
    return 1 if breaches else 0


if __name__ == "__main__":
    sys.exit(main())
