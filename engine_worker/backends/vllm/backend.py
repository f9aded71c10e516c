"""The sidecar's loop: it keeps vLLM in line with the fleet, one call at a time."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from engine_worker.backends.vllm.controls import Controls
from engine_worker.backends.vllm.health import Health
from engine_worker.backends.vllm.server import Server, ask_server
from engine_worker.backends.vllm.spool import Spool
from engine_worker.backends.vllm.streams import Streams
from engine_worker.backends.vllm.transfer import Transfer
from engine_worker.backends.vllm.upstream import Upstream, UpstreamError
from engine_worker.backends.vllm.weights import LiveWeights, tag_of
from engine_worker.engines.interface import StartupError
from engine_worker.membership.backend import Backend, Membership
from engine_worker.scheduling.queue import SequenceQueue
from engine_worker.scheduling.step import SequenceId
from readiness.records import MemoryState
from readiness.view import HEARTBEATS_PER_LEASE
from tidegate.protocol.commands import Submit
from tidegate.protocol.messages import Refusal
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.worker_settings import WorkerSettings


class VllmBackend(Backend):
    passthrough: Transfer

    def __init__(
        self,
        membership: Membership,
        *,
        upstream: Upstream,
        queue: SequenceQueue,
        spool: Spool,
        server: Server,
        end_tokens: list[int],
        boot_fingerprint: str,
        settings: WorkerSettings,
    ) -> None:
        super().__init__(membership, queue)
        self.passthrough = Transfer(upstream, spool, server.ranks, self._giving_up_weights)
        self._upstream = upstream
        self._server = server
        self._abilities = server.abilities()
        self._health = Health(upstream, settings.step_timeout)
        self._controls = Controls(upstream, self._health, queue.cache_epoch)
        self._streams = Streams(
            upstream,
            queue,
            tag=tag_of(0, boot_fingerprint),
            end_tokens=end_tokens,
            on_outputs=membership.emit,
            on_token=self._health.heard,
            on_change=self.wake,
        )
        self._weights = LiveWeights(
            membership, self._controls, self._streams, spool, self.passthrough
        )
        self._turn = asyncio.Lock()  # held by whoever is changing vLLM's state
        self._heartbeat_seconds = settings.lease / HEARTBEATS_PER_LEASE
        self._checked_at = 0.0
        self._probed_at = 0.0

    @property
    def healthy(self) -> bool:
        return not self._health.fault and not self.stuck

    @property
    def stuck(self) -> bool:
        return self._health.stuck

    async def run(self) -> None:
        while True:
            self._work.clear()
            async with self._turn:
                try:
                    await self._align()
                except UpstreamError as error:
                    self._give_up(error)
                    self._work.clear()  # or handing the requests back would cause a retry at once
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._work.wait(), self._heartbeat_seconds)

    def refusal(self, submit: Submit) -> Refusal | None:
        if not self.healthy:
            return Refusal("unavailable", "vLLM can't generate")
        return self._abilities.refusal(submit)

    def forget(self, id: SequenceId) -> None:
        self._streams.close(id)

    async def _align(self) -> None:
        # A transfer occupies vLLM's engine, which would answer nothing else until it ends.
        if self.passthrough.busy:
            self._health.heard()
            await self._follow_intent()
            return
        checked = self._check_is_due()
        if checked:
            await self._check_weights()
        pending = self._membership.take_due_commit()
        if pending:
            self._health.heard()  # the reload has the whole timeout
            await self._weights.commit(pending)
        await self._follow_intent()
        target = self._membership.take_due_memory()
        if target is not None:
            await self._change_memory(target)
            return

        if self._controls.paused:
            # A paused vLLM gives no token, so its answer to the check is all the proof there is.
            if checked and not self._health.probe_failed:
                self._health.recovered()
            return
        if self._probe_is_due():
            self._probe()
        if self.queue.can_start and not self._health.fault:
            if checked:
                self._streams.open_waiting()
            else:
                self.wake()  # they came during this turn, so check first

    def _check_is_due(self) -> bool:
        """vLLM may have restarted on other weights. Check regularly, and before it samples anew."""
        membership = self._membership
        opening = self.queue.can_start and membership.may_sample
        resuming = self._controls.paused and not membership.paused and membership.current
        in_doubt = self._health.fault or self._streams.broken
        overdue = time.monotonic() - self._checked_at >= self._heartbeat_seconds
        return bool(opening or resuming or in_doubt or overdue)

    async def _check_weights(self) -> None:
        seen = await self._controls.read_tag()
        self._checked_at = time.monotonic()
        expected = self._streams.tag
        if seen != expected:
            self._give_up(UpstreamError(f"vLLM holds weights tagged {seen!r}, not {expected!r}"))
            self._health.heard()  # the reload has the whole timeout
            await self._read_flags_again()
            if not self._controls.has_pool:
                self._membership.doubt_memory("vLLM has restarted")
                await self._controls.change_memory(MemoryState.AWAKE)  # a reload needs its memory
            await self._weights.restore(seen, self._server)

    async def _read_flags_again(self) -> None:
        """vLLM may have restarted with others. Raises Fatal if the fleet relies on the old ones."""
        try:
            server = await ask_server(self._upstream)
        except StartupError as error:
            raise Fatal(error) from error
        if changes := server.changes_since(self._server):
            raise Fatal(f"vLLM has restarted with {'; '.join(changes)}; start this worker again")
        self._server = server
        self._abilities = server.abilities()

    async def _follow_intent(self) -> None:
        membership = self._membership
        with membership.withholding_report():
            membership.settle()
            sampling = membership.may_sample
            cache_epoch = self.queue.cache_epoch
            self._streams.weights = membership.weights
            self._streams.set_flowing(sampling)
            if not sampling:
                await self._controls.pause()
            await self._controls.bring_cache_to(cache_epoch)
            if sampling:
                await self._controls.resume()

    async def _change_memory(self, target: MemoryState) -> None:
        self._health.heard()  # the change has the whole timeout
        self._membership.end([each.id for each in self.queue.running], "moved")
        error = None
        try:
            if target == MemoryState.NO_WEIGHTS:
                self._weights.forget()
                await self._weights.mark_as_writing()
            await self._controls.change_memory(target)
        except UpstreamError as failure:
            error = str(failure)
        self._membership.memory_changed(error)
        self.wake()

    @contextlib.asynccontextmanager
    async def _giving_up_weights(self) -> AsyncIterator[None]:
        """Make the worker stale and vLLM still, for a passthrough's write."""
        async with self._turn:
            self._weights.lose("vLLM's own transfer was begun and not committed")
            await self._follow_intent()
            await self._weights.mark_as_writing()
            yield

    # Failures

    def _probe_is_due(self) -> bool:
        if self._streams.broken or (self._health.fault and not self._health.probe_failed):
            return True
        quiet_for = min(self._health.silent_for, time.monotonic() - self._probed_at)
        return quiet_for >= self._heartbeat_seconds

    def _probe(self) -> None:
        """If vLLM can generate, the streams that broke before now were themselves at fault."""
        suspects = list(self._streams.broken)

        def on_result(error: UpstreamError | None) -> None:
            self._probed_at = time.monotonic()
            if error:
                self._give_up(error)
                self._health.probe_failed = True
                return
            self._health.recovered()
            for id in suspects:
                if id in self._streams.broken:
                    self._streams.fail(id, self._streams.broken[id])
            self._membership.health_changed()
            self.wake()

        self._health.probe(on_result)

    def _give_up(self, error: UpstreamError) -> None:
        """Hand every request back, and assume nothing more about vLLM's state."""
        self._health.failed(str(error))
        self._controls.paused = None
        self._membership.end(list(self.queue.sequences), "moved")
