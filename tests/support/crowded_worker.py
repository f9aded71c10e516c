"""A worker that has no memory for its KV pool while the file $GPU_IS_FULL exists."""

import os

from engine_worker import main
from engine_worker.engines.simulated import SimulatedEngine

restore_pool = SimulatedEngine.restore_pool


def restore_pool_if_there_is_room(engine):
    if os.path.exists(os.environ["GPU_IS_FULL"]):
        raise RuntimeError("out of memory")
    restore_pool(engine)


if __name__ == "__main__":
    SimulatedEngine.restore_pool = restore_pool_if_there_is_room
    main.main()
