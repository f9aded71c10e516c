"""A gated worker that lets no request hold up an update for more than a step."""

import runpy

from engine_worker.backends.pooled import holds

if __name__ == "__main__":
    holds.LONGEST_HOLD_SECONDS = 0
    runpy.run_module("tests.support.gated_worker", run_name="__main__")
