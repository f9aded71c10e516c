"""A worker whose steps can't overlap, with a cause that a page of metrics must escape."""

from engine_worker import main
from engine_worker.torch_engine.batch import Batch


def fail_to_carry(batch, tokens):
    if batch.carried:
        raise RuntimeError('a "planted" fault\n# HELP ' + "long " * 1000)


if __name__ == "__main__":
    Batch.carry_into = fail_to_carry
    main.main()
