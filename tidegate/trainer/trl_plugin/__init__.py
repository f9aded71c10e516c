"""Lets TRL's trainers use a fleet with no vLLM package and no NCCL, and looks after their runs.

TRL has no hook for this, so a few of its names are replaced. TRL still writes the requests and
reads their replies, and still gathers and merges the tensors.
"""

import functools

from tidegate.trainer.trl_plugin import asynchronous, synchronous


@functools.cache
def plug_into_trl() -> None:
    """Call it before making a trainer. It takes the admin key from TIDEGATE_ADMIN_KEY."""
    synchronous.plug_in()
    asynchronous.plug_in()
