"""A push that all of a trainer's ranks call together.

The first rank talks to the fleet, and the others only help it to gather each tensor. Every rank
goes through all the tensors in each attempt, even a failed one, so that none is left waiting in a
gather. The first rank then tells the others how the attempt ended.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from tidegate.trainer.control import FleetError
from tidegate.trainer.tensors import Pass
from tidegate.transfer.group import dist

T = TypeVar("T")


def push_together(ranks: Any, tensors: Pass, push: Callable[[], str]) -> str:
    """`push` consumes `tensors`, and runs on the first rank. All return or raise as it does."""
    if dist.get_rank(ranks) != 0:
        tensors.skip_the_rest()
        outcome = _share(ranks, None)
        if isinstance(outcome, FleetError):
            raise outcome
        return str(outcome)

    try:
        label = push()
    except Exception as error:
        # If the trainer's own code has raised, it has on the other ranks too, or they are lost.
        if not tensors.has_raised:
            tensors.skip_the_rest()
            for_others = FleetError(f"the first rank failed to push: {error!r}")
            _share(ranks, error if isinstance(error, FleetError) else for_others)
        raise
    _share(ranks, label)
    return label


def on_first_rank(ranks: Any, work: Callable[[], T]) -> T:
    """Every rank returns its result or raises its FleetError. `ranks` is None for one process."""
    if ranks is None:
        return work()
    outcome: T | FleetError | None = None
    if dist.get_rank(ranks) == 0:
        try:
            outcome = work()
        except FleetError as error:
            outcome = error
    shared = _share(ranks, outcome)
    if isinstance(shared, FleetError):
        raise shared
    return cast(T, shared)


def _share(ranks: Any, outcome: object) -> object:
    holder = [outcome]
    dist.broadcast_object_list(holder, group=ranks, group_src=0)
    return holder[0]
