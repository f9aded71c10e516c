"""vLLM's own transfer calls, passed through."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any

from engine_worker.backends.vllm.spool import Spool
from engine_worker.backends.vllm.upstream import Upstream, UpstreamError
from engine_worker.checkpoints.tensor import TensorInfo, WeightsError
from engine_worker.engines.buffers import Buffer


class Transfer:
    """Meets `Passthrough`."""

    def __init__(
        self,
        upstream: Upstream,
        spool: Spool,
        ranks: int,
        giving_up_weights: Callable[[], AbstractAsyncContextManager[None]],
    ) -> None:
        self.ranks = ranks
        self.busy = 0  # calls in flight
        self.open = False  # vLLM may have an update open
        self.complete = False  # vLLM has finished an update, and not restarted since
        self._upstream = upstream
        self._spool = spool
        self._giving_up_weights = giving_up_weights

    async def join(self, init_info: dict[str, Any]) -> None:
        with self._calling():
            await self._upstream.post("/init_weight_transfer_engine", {"init_info": init_info})

    async def write(self, update_info: dict[str, Any], *, first: bool) -> None:
        with self._calling():
            if first:
                async with self._giving_up_weights():
                    await self.abandon()
                    self.open = True
                    await self._upstream.post("/start_weight_update")
            # The update's own deadline limits this one.
            await self._upstream.post("/update_weights", {"update_info": update_info}, patient=True)

    async def finish(self) -> "_Written":
        with self._calling():
            await self._upstream.post("/finish_weight_update", {})
        self.open = False
        self.complete = True
        return _Written(self._spool)

    async def abandon(self) -> None:
        """vLLM has no cancel, and starts no update while one is open."""
        if self.open:
            with contextlib.suppress(UpstreamError):  # it closes a failed one by itself
                await self._upstream.post("/finish_weight_update", {})
        self.forget()

    def forget(self) -> None:
        self.open = False
        self.complete = False

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        self.busy += 1
        try:
            yield
        except UpstreamError as error:
            raise WeightsError(str(error)) from error
        finally:
            self.busy -= 1


class _Written:
    """Weights that are in vLLM already, and nowhere else."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool

    def lend(self, tensor: TensorInfo) -> Buffer:
        raise WeightsError("an update can't mix vLLM's own transfer with other parts")

    def prepare(self) -> None:
        """vLLM's finish call has done it."""

    def commit(self) -> None:
        self._spool.hold(None)
