"""What compiling the CPU's kernels adds to a worker's start."""

import tempfile
import time

from loadtest.bench.figures import Figure, medians_in_turns
from loadtest.bench.stacks import new_fleet


def measure(rounds: int) -> list[Figure]:
    with tempfile.TemporaryDirectory() as cache:

        def start(dtype: str, cache_folder: str) -> float:
            with new_fleet() as fleet:
                began = time.perf_counter()
                variables = {"NUMBA_CACHE_DIR": cache_folder}
                fleet.start(engine="torch", threads=None, dtype=dtype, environment=variables)
                return time.perf_counter() - began

        start("auto", cache)
        subjects = {
            "cached": lambda: start("auto", cache),
            "the first time": lambda: start("auto", tempfile.mkdtemp(dir=cache)),
            "with nothing to compile, in bfloat16": lambda: start("bfloat16", cache),
        }
        seconds = medians_in_turns(subjects, rounds, lambda subject: subject())
    return [Figure("Start-up", "seconds until ready", seconds)]
