"""How a stale worker gets the fleet's weights: from a peer, or else from their checkpoint."""

import asyncio
import random
from collections.abc import Collection
from dataclasses import dataclass

from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.engines.interface import StagedWeights
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.copying import stage_in_order
from engine_worker.updates.job import Job, describe
from engine_worker.updates.peer import open_peer
from engine_worker.updates.staging import Source, stage_source
from engine_worker.updates.vision import complete_tower
from readiness.records import BOOT_WEIGHTS, HOLDS_TOWER, Report, WeightsId

_PEERS_TO_TRY = 2
_LONGEST_BACKOFF_HEARTBEATS = 64


@dataclass
class CatchUp(Job):
    """One attempt. Its methods raise Superseded at other weights, an update or a sleep."""

    weights: WeightsId
    peer: str | None = None  # the one that gave the weights
    _known_peers: Collection[str] = ()

    def is_wanted(self) -> bool:
        member = self.target.member
        unchanged = member.intent.weights.same_tensors(self.weights)
        return unchanged and member.may_catch_up and not self.target.open_update()

    async def fetch(self) -> StagedWeights:
        """Raises WeightsError, with the cause for each source that was tried."""
        await self.view.refresh()
        peers = self._peers()
        self._known_peers = {peer.id for peer in peers}
        failures = [] if peers else ["no peer holds them"]
        # Any error is caught, since a worker that exited could not be recovered by an update.
        random.shuffle(peers)
        peers.sort(key=lambda peer: HOLDS_TOWER not in peer.features)
        for peer in peers[:_PEERS_TO_TRY]:
            try:
                return await self._from_peer(peer)
            except Exception as error:
                failures.append(f"peer {peer.id}: {describe(error)}")
        sources = {"their source": self.weights}
        if self.weights.saved_fingerprint:
            sources["their source before the save"] = self.weights.before_any_save()
        for name, weights in sources.items():
            try:
                return await self._from_checkpoints(weights)
            except Exception as error:
                failures.append(f"{name}: {describe(error)}")
        raise WeightsError("; ".join(failures))

    async def back_off(self, failures: int) -> None:
        """Reading a checkpoint again is costly, so wait longer each time, or for a new peer."""
        for _ in range(min(2**failures, _LONGEST_BACKOFF_HEARTBEATS)):
            await self.run(asyncio.sleep(self.view.heartbeat))
            if any(peer.id not in self._known_peers for peer in self._peers()):
                return

    def _peers(self) -> list[Report]:
        return [
            report
            for report in self.view.snapshot.reports.values()
            if report.id != self.target.worker_id
            and report.state != "stale"
            and report.generation == self.weights.generation
        ]

    async def _from_peer(self, peer: Report) -> StagedWeights:
        checker = self.target.new_checker()
        await self.run_in_thread(self._copy_from, peer, checker)
        self.peer = peer.id
        return checker.staged

    def _copy_from(self, peer: Report, checker: UpdateChecker) -> None:
        target = self.target
        with_tower = bool(target.spec.vision) and HOLDS_TOWER in peer.features
        names = set(target.holder.exported or target.spec.shapes)
        if not with_tower:
            names -= target.spec.vision
        key = target.settings.worker_key
        with open_peer(peer.url, key, self.weights, names, with_tower=with_tower) as tensors:
            stage_in_order(checker, tensors)
        if not with_tower:
            complete_tower(target, checker, self.weights.tower_or_source)
        checker.staged.prepare()

    async def _from_checkpoints(self, weights: WeightsId) -> StagedWeights:
        target = self.target
        if not weights.sources and weights.fingerprint != target.boot.fingerprint:
            raise WeightsError("they did not come from a complete checkpoint")
        paths = weights.sources or (BOOT_WEIGHTS,)
        source = Source(paths, weights.revision, weights.source_fingerprint, weights.tower)
        result = await self.run_in_thread(stage_source, target, target.new_checker(), source)
        return result.staged
