"""`python -m loadtest.chaos`: exits 1 if the fleet breaks a promise."""

import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import uvloop

from loadtest.chaos import check_fleet, logs, report, timeline
from loadtest.chaos.check_memory import check_memory
from loadtest.chaos.check_refusals import check_refusals
from loadtest.chaos.check_streams import Reference, check_streams
from loadtest.chaos.flags import flag_parser, parse_flags
from loadtest.chaos.history import Breach, History
from loadtest.chaos.rounds import Rounds, RunSettings
from loadtest.chaos.simulated_reference import SimulatedReference
from loadtest.chaos.stack import Stack
from loadtest.harness.versions import UnknownCommit, install_commit


def _interrupt(signal_number: int, frame: object) -> None:
    signal.raise_signal(signal.SIGINT)


def _reference(stack: Stack, history: History) -> Reference:
    if stack.engine == "simulated":
        return SimulatedReference(history)
    # Transformers takes seconds to import, and only this mode needs it.
    from loadtest.chaos.transformers_reference import TransformersReference

    return TransformersReference(history, boot_checkpoint=stack.model)


def _all_breaches(stack: Stack, history: History, reference: Reference) -> list[Breach]:
    without_redis = logs.periods_without_redis(stack, history)
    return [
        *history.breaches,
        *check_streams(history, reference),
        *check_refusals(history, stack.lease),
        *check_fleet.check_readiness(history, without_redis, stack.lease),
        *check_fleet.check_logs(history, stack.launched),
        *check_memory(history),
    ]


def main() -> int:
    parser = flag_parser()
    flags = parse_flags(parser)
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
        skip=tuple(flags.skip),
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
    stack = Stack(folder, flags.lease, flags.engine, flags.sabotage, versions, flags.max_num_seqs)
    history = History()
    try:
        rounds = Rounds(stack, history, settings)
        unknown = {*settings.only, *settings.skip} - set(rounds.kinds)
        if unknown:
            known = ", ".join(rounds.kinds)
            parser.error(f"no such fault: {', '.join(unknown)}; there are {known}")
        stack.start()
        uvloop.run(rounds.run())
    finally:
        stack.close()

    logs.complete_exchanges(stack, history)
    reference = _reference(stack, history)
    breaches = _all_breaches(stack, history, reference)
    summary = report.summarise(history, reference.tokens_checked, breaches)
    (flags.out / "report.json").write_text(json.dumps(summary, indent=2) + "\n")
    title = (
        f"Chaos run, seed {settings.seed}: {history.accepted():,} requests, "
        f"{len(history.faults)} faults, {len(breaches):,} breaches"
    )
    timeline.draw(history, rounds.kinds, title, flags.out / "timeline.png")
    log_folder = flags.out / folder.name
    print(f"timeline.png and report.json are in {flags.out}, and the logs in {log_folder}")
    report.show(summary)
    return 1 if breaches else 0


if __name__ == "__main__":
    sys.exit(main())
