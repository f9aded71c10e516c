"""TRANSITION"""

from readiness.records import WeightsId


def sources_of(weights: WeightsId) -> tuple[str, ...]:
    return weights.sources_or_boot
