"""Staged weights that are ready to go live."""

from dataclasses import dataclass

from engine_worker.engines.interface import StagedWeights
from readiness.records import WeightsId


@dataclass(frozen=True, slots=True)
class Offer:
    """The backend commits it if the intent names these very weights. A rollback just drops it."""

    weights: WeightsId
    staged: StagedWeights
