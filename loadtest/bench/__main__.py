"""Run benchmarks, print their figures and plot them."""

import argparse
import contextlib
import resource
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from loadtest.bench import (
    adapters,
    conversations,
    embeddings,
    episodes,
    fleet_size,
    open_streams,
    overlap,
    parsing,
    relay,
    rollouts,
    serving,
    several_fleets,
    sharing,
    split,
    start_up,
)
from loadtest.bench.figures import Figure, plot
from loadtest.harness.checkpoints import REAL_MODEL
from loadtest.harness.versions import CHECKOUT, UnknownCommit, Version, install_commit


@contextlib.contextmanager
def _versions(flags: argparse.Namespace) -> Iterator[dict[str, Version]]:
    versions = {"Tidegate": CHECKOUT}
    with tempfile.TemporaryDirectory() as folder:
        if flags.baseline:
            versions[f"baseline {flags.baseline}"] = install_commit(flags.baseline, Path(folder))
        yield versions


def _gateway(flags: argparse.Namespace) -> list[Figure]:
    with _versions(flags) as versions:
        figures = relay.measure(versions, flags.router, flags.rounds)
        figures += open_streams.measure(versions, flags.rounds)
    return figures


def _parsing(flags: argparse.Namespace) -> list[Figure]:
    with _versions(flags) as versions:
        return parsing.measure(versions, flags.rounds)


def _conversations(flags: argparse.Namespace) -> list[Figure]:
    with _versions(flags) as versions:
        return conversations.measure(versions, flags.rounds)


def _episodes(flags: argparse.Namespace) -> list[Figure]:
    return episodes.measure(episodes.Load())


def _overlap(flags: argparse.Namespace) -> list[Figure]:
    return overlap.measure(flags.rounds)


def _serving(flags: argparse.Namespace) -> list[Figure]:
    peers = dict(peer.split("=", 1) for peer in flags.peer)
    return serving.measure(flags.model, peers, flags.rounds)


def _start_up(flags: argparse.Namespace) -> list[Figure]:
    return start_up.measure(flags.rounds)


def _adapters(flags: argparse.Namespace) -> list[Figure]:
    return adapters.measure(flags.rounds)


def _sharing(flags: argparse.Namespace) -> list[Figure]:
    return sharing.measure(flags.rounds)


def _split(flags: argparse.Namespace) -> list[Figure]:
    return split.measure()


def _fleet(flags: argparse.Namespace) -> list[Figure]:
    return fleet_size.measure()


def _several_fleets(flags: argparse.Namespace) -> list[Figure]:
    return several_fleets.measure(flags.rounds)


def _rollouts(flags: argparse.Namespace) -> list[Figure]:
    return rollouts.measure()


def _updates(flags: argparse.Namespace) -> list[Figure]:
    from loadtest.bench import updates  # it imports torch, whose threads the others can do without

    return updates.measure(flags.rounds)


def _swaps(flags: argparse.Namespace) -> list[Figure]:
    from loadtest.bench import swaps  # it imports torch too

    return swaps.measure(flags.rounds)


def _families(flags: argparse.Namespace) -> list[Figure]:
    from loadtest.bench import families  # it imports torch too

    return families.measure(flags.rounds)


def _recurrent(flags: argparse.Namespace) -> list[Figure]:
    from loadtest.bench import recurrent  # it imports torch too

    return recurrent.measure(flags.rounds)


def _sampler(flags: argparse.Namespace) -> list[Figure]:
    from loadtest.bench import sampler  # it imports torch too

    return sampler.measure(flags.rounds)


def _handoff(flags: argparse.Namespace) -> list[Figure]:
    from loadtest.bench import handoff  # it imports torch too

    return handoff.measure(flags.rounds)


def _embeddings(flags: argparse.Namespace) -> list[Figure]:
    return embeddings.measure(flags.rounds)


_BENCHMARKS = {
    "gateway": _gateway,
    "parsing": _parsing,
    "conversations": _conversations,
    "episodes": _episodes,
    "overlap": _overlap,
    "sampler": _sampler,
    "serving": _serving,
    "start-up": _start_up,
    "families": _families,
    "recurrent": _recurrent,
    "adapters": _adapters,
    "embeddings": _embeddings,
    "sharing": _sharing,
    "split": _split,
    "handoff": _handoff,
    "fleet": _fleet,
    "several-fleets": _several_fleets,
    "updates": _updates,
    "swaps": _swaps,
    "rollouts": _rollouts,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m loadtest.bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(_BENCHMARKS), help="default: all")
    parser.add_argument(
        "--router",
        default=shutil.which("vllm-router"),
        help="path of vllm-router (default: on PATH)",
    )
    parser.add_argument(
        "--baseline",
        metavar="COMMIT",
        help="an earlier commit to measure beside this code, in gateway, parsing and conversations",
    )
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="NAME=URL",
        help="a running server of the same model",
    )
    parser.add_argument("--model", default=REAL_MODEL, help="the model that serving serves")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the plots")
    return parser


def _raise_open_file_limit() -> None:
    """Each stream is a socket, and thousands of them pass the usual limit of 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def main() -> None:
    parser = _parser()
    flags = parser.parse_args()
    names = flags.names or list(_BENCHMARKS)
    for name in names:
        if name not in _BENCHMARKS:
            parser.error(f"there is no benchmark {name!r}")
    if flags.baseline and not {"gateway", "parsing", "conversations"} & set(names):
        parser.error("--baseline: only gateway, parsing and conversations take one")

    _raise_open_file_limit()
    for name in names:
        try:
            figures = _BENCHMARKS[name](flags)
        except UnknownCommit:
            parser.error(f"--baseline: this clone has no commit {flags.baseline!r}")
        print(*figures, sep="\n", flush=True)
        plot(figures, flags.out / f"bench-{name}.png")


if __name__ == "__main__":
    main()
