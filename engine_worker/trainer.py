"""Where the first release kept the trainer's client. New code imports it from `tidegate`."""

from tidegate.trainer.client import FleetError, Tensors, TrainerClient

__all__ = ["FleetError", "Tensors", "TrainerClient"]
