"""How a stale worker gets the fleet's weights: from a peer, or else from their checkpoint."""

import asyncio
import random

from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.updates.job import Job, describe
from engine_worker.updates.offer import Offer
from engine_worker.updates.target import UpdateTarget
from readiness.records import BOOT_WEIGHTS, Report, WeightsId
from readiness.view import FleetView
from tidegate.runtime.wakeup import Signal

_PEERS_TO_TRY = 2
_LONGEST_BACKOFF_BEATS = 64


class CatchUp:
    """One attempt. Its methods raise Superseded at other weights, an update or a sleep."""

    def __init__(self, target: UpdateTarget, view: FleetView, changed: Signal) -> None:
        self.weights = target.member.intent.weights
        self.peer: str | None = None  # the one that gave the weights
        self._target = target
        self._view = view
        self._job = Job(self.is_wanted, changed)
        self._known_peers: set[str] = set()

    def is_wanted(self) -> bool:
        member = self._target.member
        unchanged = member.intent.weights.same_tensors(self.weights)
        return unchanged and member.may_catch_up and not self._target.open_update()

    async def fetch(self) -> Offer:
        """Raises WeightsError, with the cause for each place that was tried."""
        await self._view.refresh()
        peers = self._peers()
        self._known_peers = {peer.id for peer in peers}
        failures = [] if peers else ["no peer holds them"]
        # Any error is caught, since a worker that exited could not be recovered by an update.
        for peer in random.sample(peers, min(len(peers), _PEERS_TO_TRY)):
            try:
                return await self._from_peer(peer)
            except Exception as error:
                failures.append(f"peer {peer.id}: {describe(error)}")
        sources = {"their source": self.weights}
        if self.weights.saved_fingerprint:
            sources["their source before the save"] = self.weights.before_any_save()
        for name, source in sources.items():
            try:
                return await self._from_checkpoints(source)
            except Exception as error:
                failures.append(f"{name}: {describe(error)}")
        raise WeightsError("; ".join(failures))

    async def back_off(self, failures: int) -> None:
        """Reading a checkpoint again is costly, so wait longer each time, or for a new peer."""
        for _ in range(min(2**failures, _LONGEST_BACKOFF_BEATS)):
            await self._job.run(asyncio.sleep(self._view.beat))
            if any(peer.id not in self._known_peers for peer in self._peers()):
                return

    def _peers(self) -> list[Report]:
        return [
            report
            for report in self._view.snapshot.reports.values()
            if report.id != self._target.worker_id
            and report.state != "stale"
            and report.generation == self.weights.generation
        ]

    async def _from_peer(self, peer: Report) -> Offer:
        checker = self._target.new_checker()
        await self._job.run_in_thread(self._target.stage_from_peer, checker, peer, self.weights)
        await self._job.run_in_thread(checker.staged.prepare)
        self.peer = peer.id
        return Offer(self.weights, checker.staged)

    async def _from_boot_files(self) -> Offer:
        checker = self._target.new_checker()
        await self._job.run_in_thread(self._target.boot.stage, checker)
        await self._job.run_in_thread(checker.staged.prepare)
        return Offer(self.weights, checker.staged)

    async def _from_checkpoints(self, source: WeightsId) -> Offer:
        paths = source.sources
        names_no_files = paths in ((), (BOOT_WEIGHTS,))
        if names_no_files and source.fingerprint == self._target.boot.fingerprint:
            return await self._from_boot_files()
        if paths == (BOOT_WEIGHTS,):
            raise WeightsError("this worker started with other weights than the fleet did")
        if not paths:
            raise WeightsError("they did not come from a complete checkpoint")
        revision = source.revision
        folders = await self._job.run_in_thread(self._target.fetch_checkpoints, paths, revision)
        checker = self._target.new_checker()
        await self._job.run_in_thread(self._target.stage_committed_checkpoints, checker, folders)
        if checker.seal(partial=False) != source.source_fingerprint:
            raise WeightsError(f"{', '.join(paths)} has changed since the update")
        await self._job.run_in_thread(checker.staged.prepare)
        return Offer(self.weights, checker.staged)
