"""What Tidegate's processes and its trainers share. Trainers import `TrainerClient` from here."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tidegate.trainer.client import FleetError, TrainerClient

__all__ = ["FleetError", "TrainerClient"]


def __getattr__(name: str) -> object:
    # The client loads torch. Gateways import this package too, so it is loaded on first use.
    if name in __all__:
        return getattr(importlib.import_module("tidegate.trainer.client"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
