"""The sidecar's engine loop: it keeps vLLM in line with the member, one call at a time.

vLLM's weight version is a tag of ours, which a restart resets. Reading it back shows whether vLLM still
is as this loop left it. While weights are being written the tag says so, for a sidecar that dies meanwhile.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from engine_worker.backends.stepped.handoff import Handoffs
from engine_worker.backends.vllm.health import Health
from engine_worker.backends.vllm.spool import Files, Spool
from engine_worker.backends.vllm.streams import StreamScheduler
from engine_worker.backends.vllm.transfer import Transfer
from engine_worker.backends.vllm.translation import Abilities
from engine_worker.backends.vllm.upstream import Upstream, UpstreamError
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.updates.updater import Offer
from readiness.view import BEATS_PER_LEASE
from tidegate.protocol.commands import Submit
from tidegate.protocol.messages import Refusal

if TYPE_CHECKING:
    from engine_worker.membership.worker import Worker

log = logging.getLogger("tidegate.vllm")

_UNTOUCHED = "default"
_WRITING = "tidegate:writing"


class VllmBackend:
    handoffs: Handoffs | None = None
    _worker: "Worker"

    def __init__(
        self,
        upstream: Upstream,
        streams: StreamScheduler,
        spool: Spool,
        abilities: Abilities,
        fingerprint: str,
        timeout: float,
    ) -> None:
        self.scheduler: Scheduler = streams
        self._upstream, self._streams, self._spool, self._abilities = (
            upstream,
            streams,
            spool,
            abilities,
        )
        self._health = Health(upstream, timeout)
        self._transfer = Transfer(upstream, spool, self._surrendered)
        self._turn = asyncio.Lock()
        self._paused: bool | None = None  # None when vLLM may be either
        self._era: int | None = (
            streams.pool.cache_epoch
        )  # of vLLM's prefix cache; None if it is of none
        self._checked_at = self._probed_at = self._beat = 0.0
        streams.tag = _tag(0, fingerprint)

    @property
    def healthy(self) -> bool:
        return not self._health.fault and not self.stuck

    @property
    def stuck(self) -> bool:
        return self._health.stuck

    def refusal(self, submit: Submit) -> Refusal | None:
        if not self.healthy:
            return Refusal("unavailable", "vLLM can't generate")
        return self._abilities.refusal(submit)

    async def run(self, worker: "Worker") -> None:
        self._worker, streams = worker, self._streams
        worker.updater.in_place = self._transfer
        streams.on_outputs, streams.on_change = worker.emit, worker.work.set
        streams.on_token = self._health.heard
        self._beat = worker.view.lease / BEATS_PER_LEASE
        while True:
            worker.work.clear()
            async with self._turn:
                try:
                    await self._align()
                except UpstreamError as error:
                    self._give_up(error)
                    worker.work.clear()  # or handing the requests back would cause a retry at once
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(worker.work.wait(), self._beat)

    async def _align(self) -> None:
        worker, streams, health = self._worker, self._streams, self._health
        # A transfer occupies vLLM's engine, which would answer nothing else until it ends.
        if self._transfer.busy:
            health.heard()
            await self._follow()
            return
        opening = streams.can_open and not worker.member.frozen
        resuming = self._paused and not worker.member.intent.pause and worker.member.current
        due = time.monotonic() - self._checked_at >= self._beat
        if checked := bool(due or opening or resuming or health.fault or streams.broken):
            await self._check_tag()
        if offer := worker.updater.take_due():
            await self._commit(offer)
        await self._follow()
        if self._paused:
            if checked and not health.probe_failed:
                health.recovered()
        elif streams.broken or (health.fault and not health.probe_failed) or self._probe_is_due():
            self._probe()
        if not self._paused and not health.fault and streams.can_open:
            if checked:
                streams.open_streams()
            else:
                worker.work.set()

    async def _follow(self) -> None:
        worker, streams = self._worker, self._streams
        with worker.withholding_report():
            worker.settle()
            sampling, cache_epoch = worker.member.may_sample, streams.pool.cache_epoch
            streams.weights = worker.member.weights
            streams.flow(sampling)
            if not sampling:
                await self._pause()
            if cache_epoch != self._era:
                await self._reset_cache()
                self._era = cache_epoch
            if sampling and self._paused is not False:
                self._paused = None
                await self._upstream.post("/resume")
                self._paused = False
                self._health.heard()

    async def _pause(self) -> None:
        if not self._paused:
            self._health.cancel_probe()
            self._paused = None
            await self._upstream.post("/pause?mode=keep&clear_cache=false")
            self._paused = True

    async def _reset_cache(self) -> None:
        reply = await self._upstream.post(
            "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
        )
        if not reply["success"]:
            raise UpstreamError("vLLM did not reset its prefix cache", 500)

    # Weights

    async def _check_tag(self) -> None:
        streams, spool = self._streams, self._spool
        seen = await self._read_tag()
        self._checked_at = time.monotonic()
        if seen == streams.tag:
            return
        self._give_up(UpstreamError(f"vLLM holds weights tagged {seen!r}, not {streams.tag!r}"))
        self._health.heard()  # the reload has the whole timeout
        if seen == _WRITING:  # an earlier sidecar may have died in the middle of a transfer
            self._transfer.open = True
        if spool.live and not spool.live.is_intact():
            self._lose(
                f"{spool.live.folder} has changed, so vLLM may have started on other weights"
            )
            await self._set_tag(_WRITING)
        elif spool.live is spool.boot and seen == _UNTOUCHED:
            await self._set_tag(streams.tag)
        elif spool.live:
            try:
                await self._reload(spool.live, streams.tag)
            except UpstreamError as error:
                if error.status is None:
                    raise
                self._lose(str(error))
        else:
            self._lose("vLLM has restarted, and no files hold its weights")
            self._transfer.forget()
            await self._set_tag(_WRITING)

    async def _commit(self, offer: Offer) -> None:
        streams, tag = self._streams, _tag(offer.generation, offer.fingerprint)
        streams.flow(False)
        streams.before_commit()
        self._health.heard()
        try:
            if isinstance(offer.staged, Files):
                await self._reload(offer.staged, tag)
            elif self._transfer.complete and await self._read_tag() == _WRITING:
                await self._set_tag(tag)
            else:
                raise UpstreamError("vLLM has restarted since the transfer", 500)
        except UpstreamError as error:
            self._lose(str(error))
        else:
            offer.staged.commit()
            streams.tag = tag
            self._worker.updater.committed(offer)  # which begins an era, so the cache is reset next

    async def _reload(self, files: Files, tag: str) -> None:
        await self._pause()
        await self._set_tag(_WRITING)
        await self._transfer.abandon()
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(files.folder)}}
        await self._upstream.post("/collective_rpc", call)
        self._era = None
        await self._set_tag(tag)

    def _lose(self, cause: str) -> None:
        log.warning("vLLM's weights are unknown", extra={"fields": {"cause": cause}})
        self._spool.hold(None)
        self._streams.tag = _WRITING
        self._worker.updater.lost(cause)

    @contextlib.asynccontextmanager
    async def _surrendered(self) -> AsyncIterator[None]:
        """Make the worker stale and vLLM still, for a write in place."""
        async with self._turn:
            self._lose("vLLM's own transfer was begun and not committed")
            await self._follow()
            await self._set_tag(_WRITING)
            yield

    async def _read_tag(self) -> str:
        return str((await self._upstream.get("/weight_info"))["weight_version"])

    async def _set_tag(self, tag: str) -> None:
        await self._upstream.post("/update_weight_version", {"new_version": tag})

    # Failures

    def _probe_is_due(self) -> bool:
        quiet = min(self._health.silent_for, time.monotonic() - self._probed_at)
        return quiet >= self._beat

    def _probe(self) -> None:
        streams, suspects = self._streams, list(self._streams.broken)

        def on_result(error: UpstreamError | None) -> None:
            self._probed_at = time.monotonic()
            if error:
                self._give_up(error)
                self._health.probe_failed = True
                return
            self._health.recovered()
            for id in suspects:
                if id in streams.broken:
                    streams.fail(id, streams.broken[id])
            self._worker.view.wake()
            self._worker.work.set()

        self._health.probe(on_result)

    def _give_up(self, error: UpstreamError) -> None:
        """Hand every request back, and assume nothing more about vLLM's state."""
        self._health.failed(str(error))
        self._health.probe_failed, self._paused = False, None
        self._worker.member.end(list(self._streams.sequences), "moved")


def _tag(generation: int, fingerprint: str) -> str:
    return f"tidegate:{generation}:{fingerprint}"
