"""Lets TRL's trainers use a fleet with no vLLM package and no NCCL, and looks after their runs.

TRL has no hook for this, so a few of its names are replaced. TRL still writes the requests and
reads their replies, and still gathers and merges the tensors.
"""

import functools
from collections.abc import Callable
from typing import Any

from tidegate.trainer.trl_plugin import asynchronous, patching, synchronous


@functools.cache
def plug_into_trl() -> None:
    """Call it before making a trainer. It takes the admin key from TIDEGATE_ADMIN_KEY."""
    synchronous.plug_in()
    asynchronous.plug_in()
    patching.wrap("trainer.base_trainer", "_BaseTrainer.train", _train)


def _train(train: Callable[..., Any], trainer: Any, *args: Any, **options: Any) -> Any:
    """No callback hears of a run that raises."""
    try:
        return train(trainer, *args, **options)
    finally:
        if hasattr(trainer, "tidegate_run"):
            trainer.tidegate_run.end()
