"""The chaos run's command line."""

import argparse
from pathlib import Path

from loadtest.chaos.hostile import HOSTILE_REQUESTS
from loadtest.chaos.sabotage import SABOTAGES
from loadtest.chaos.stack import ENGINES, NAMES
from loadtest.harness.versions import RELEASE_COMMIT
from tidegate.runtime.settings import count, number, seconds

# The defaults of two modes. A flag that is given still wins.
_TORCH_DEFAULTS = {"requests": 1000, "faults": 1, "clients": 16}
_TWO_RELEASES_DEFAULTS = {
    "baseline": RELEASE_COMMIT,
    # Each kind of gateway then meets each kind of worker, and hand-offs cross the releases.
    "baseline_for": ("gateway-1", "worker-1", "worker-2"),
    # The last release has no defence against these, so a breach would say nothing about the mix.
    "skip": (*HOSTILE_REQUESTS, "rollout-taken"),
}


def parse_flags(parser: argparse.ArgumentParser) -> argparse.Namespace:
    flags = parser.parse_args()
    if flags.engine == "torch":
        parser.set_defaults(**_TORCH_DEFAULTS)
    if flags.two_releases:
        parser.set_defaults(**_TWO_RELEASES_DEFAULTS)
    flags = parser.parse_args()
    if flags.sabotage and flags.baseline:
        parser.error("--sabotage patches this checkout, so it can't be used with another release")
    return flags


def flag_parser() -> argparse.ArgumentParser:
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
    add("--max-num-seqs", type=count, help="each worker's slots; with few, backlogs form and move")
    add("--rest", type=seconds, default=2.0, help="most seconds between two control faults")
    add("--lease", type=number(float, 0.5), default=2.0, help="the fleet's lease, in seconds")
    add("--max-seconds", type=count, default=900, help="the run fails if it takes longer")
    add("--only", nargs="+", default=(), metavar="FAULT", help="inject only these kinds")
    add("--skip", nargs="*", default=(), metavar="FAULT", help="inject all kinds but these")
    add(
        "--engine",
        choices=ENGINES,
        default="simulated",
        help="torch makes a short run, which checks each logprob against transformers",
    )
    add("--sabotage", choices=SABOTAGES, help="break the gateways; the run must then fail")
    add("--two-releases", action="store_true", help="run half of the fleet on the last release")
    add("--baseline", metavar="COMMIT", help="run this commit's processes")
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
