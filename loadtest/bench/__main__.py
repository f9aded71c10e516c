"""Run benchmarks, print their figures and plot them."""

import argparse
import resource
import shutil
from pathlib import Path

from loadtest.bench import relay, serving, split
from loadtest.bench.figures import plot


def main() -> None:
    benchmarks = {
        "gateway": lambda: relay.compare(flags.router, flags.rounds) + relay.open_streams(),
        "serving": lambda: serving.measure(
            dict(peer.split("=", 1) for peer in flags.peer), flags.rounds
        ),
        "split": split.measure,
    }
    parser = argparse.ArgumentParser(prog="python -m loadtest.bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(benchmarks), help="default: all")
    parser.add_argument(
        "--router",
        default=shutil.which("vllm-router"),
        help="path of vllm-router (default: on PATH)",
    )
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="NAME=URL",
        help="a running server of the same model",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the plots")
    flags = parser.parse_args()
    if unknown := set(flags.names) - set(benchmarks):
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for name in flags.names or benchmarks:
        figures = benchmarks[name]()
        print(*figures, sep="\n", flush=True)
        plot(figures, flags.out / f"bench-{name}.png")


if __name__ == "__main__":
    main()
