"""vLLM's own weight transfer, which writes into the live weights and so has nothing to roll back to.

The worker is stale from the first write on. Only a commit of complete weights lets it sample again.
"""

from typing import Any, Protocol

from engine_worker.engines.interface import StagedWeights


class InPlace(Protocol):
    """Each method raises WeightsError if the engine refuses."""

    async def join(self, init_info: dict[str, Any]) -> None: ...

    async def write(self, update_info: dict[str, Any], *, first: bool) -> None: ...

    async def finish(self) -> StagedWeights: ...
