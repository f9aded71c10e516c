"""A backend's own weight transfer, which overwrites the live weights and so can't roll back.

The worker is stale from the first write on. Only a commit of complete weights lets it sample again.
"""

from typing import Any, Protocol

from engine_worker.engines.interface import StagedWeights


class InPlace(Protocol):
    """Each method raises WeightsError if the backend refuses."""

    ranks: int  # how many it takes in a trainer's group

    async def join(self, init_info: dict[str, Any]) -> None: ...

    async def write(self, update_info: dict[str, Any], *, first: bool) -> None: ...

    async def finish(self) -> StagedWeights: ...
