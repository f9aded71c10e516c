"""vLLM's control routes, and what we know of its state from having called them."""

from pathlib import Path

from engine_worker.backends.vllm.health import Health
from engine_worker.backends.vllm.upstream import Upstream, UpstreamError
from readiness.records import MemoryState


class Controls:
    """Each call raises UpstreamError."""

    def __init__(self, upstream: Upstream, health: Health, cache_epoch: int) -> None:
        self.paused: bool | None = None  # None when it may be either, as after a failed call
        self.has_pool: bool | None = True  # likewise
        self._upstream = upstream
        self._health = health
        self._cache_epoch: int | None = cache_epoch  # None when its prefix cache must be reset

    async def pause(self) -> None:
        if self.paused:
            return
        self._health.cancel_probe()
        self.paused = None
        await self._upstream.post("/pause?mode=keep&clear_cache=false")
        self.paused = True

    async def resume(self) -> None:
        if self.paused is False:
            return
        self.paused = None
        await self._upstream.post("/resume")
        self.paused = False
        self._health.heard()

    async def change_memory(self, target: MemoryState) -> None:
        """vLLM must hold no requests, since it resumes by itself once it is fully awake."""
        self._health.cancel_probe()
        may_have_pool = self.has_pool is not False
        self.has_pool = None
        self.paused = None
        if target == MemoryState.AWAKE:
            await self._upstream.post("/wake_up")
        elif target == MemoryState.NO_KV_CACHE:
            if may_have_pool:
                # Not every release of vLLM can give back its pool alone.
                await self._upstream.post("/sleep?level=1&mode=keep")
            await self._upstream.post("/wake_up?tags=weights")
        else:
            level = 1 if target == MemoryState.WEIGHTS_ON_HOST else 2
            await self._upstream.post(f"/sleep?level={level}&mode=keep")
        self.has_pool = target == MemoryState.AWAKE
        await self.pause()

    async def bring_cache_to(self, cache_epoch: int) -> None:
        """Reset vLLM's prefix cache if the queue's has been cleared since the last time."""
        if cache_epoch == self._cache_epoch:
            return
        path = "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
        reply = await self._upstream.post(path)
        if not reply["success"]:
            raise UpstreamError("vLLM did not reset its prefix cache", 500)
        self._cache_epoch = cache_epoch

    async def reload_weights(self, folder: Path) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        await self._upstream.post("/collective_rpc", call)
        self._cache_epoch = None

    async def read_tag(self) -> str:
        reply = await self._upstream.get("/weight_info")
        return str(reply["weight_version"])

    async def set_tag(self, tag: str) -> None:
        await self._upstream.post("/update_weight_version", {"new_version": tag})
