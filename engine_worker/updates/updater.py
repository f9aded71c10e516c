"""Brings a worker's weights into line with the intent, one job at a time.

A job is an update (transaction.py), catching up (catch_up.py) or preparing for an update
(preparing.py). It works beside the live weights, unless it is passed through to the backend. The
first two end in a pending commit, which the backend carries out with no step in flight.
"""

import contextlib
import gc
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace

from engine_worker.checkpoints.files import folder_to_write
from engine_worker.checkpoints.shards import stamp_shards
from engine_worker.checkpoints.tensor import RawTensor, WeightsError
from engine_worker.updates.catch_up import CatchUp
from engine_worker.updates.groups import BroadcastGroups
from engine_worker.updates.job import Superseded
from engine_worker.updates.peer import stream_to_peer
from engine_worker.updates.preparing import PreparedWeights, Preparing, due_preparation
from engine_worker.updates.saving import save_checkpoint
from engine_worker.updates.target import PendingCommit, UpdateTarget
from engine_worker.updates.transaction import Transaction
from readiness.changes.saves import SavedFolder
from readiness.records import HOLDS_TOWER, SAVES, Preparation, Report, WeightsId
from readiness.view import FleetView
from tidegate.runtime.threads import in_thread, return_freed_memory
from tidegate.runtime.wakeup import Signal

log = logging.getLogger("tidegate.weights")


class Updater:
    def __init__(
        self,
        target: UpdateTarget,
        groups: BroadcastGroups,
        view: FleetView,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when a commit is pending, or the worker's report has changed."""
        self.has_job = False
        self._target = target
        self._member = target.member
        self._groups = groups
        self._view = view
        self._on_change = on_change
        self._changed = Signal()
        self._transaction: Transaction | None = None
        self._preparing: Preparing | None = None
        self._seen_preparation: Preparation | None = None
        self._prepared = PreparedWeights()
        self._pending: PendingCommit | None = None
        self._committing = False
        self._why_stale: str | None = None
        self._failed_catch_ups = 0

    def on_intent(self) -> None:
        self._groups.follow(self._member.intent)
        if not self._member.may_catch_up:
            # A wake waits for a new attempt, so the failure of an old one must not stand for it.
            self._why_stale = None
            self._failed_catch_ups = 0
        self._changed.notify()

    def on_read(self) -> None:
        preparation = self._view.snapshot.preparation
        if preparation != self._seen_preparation:
            self._seen_preparation = preparation
            self._changed.notify()

    def add_to(self, report: Report) -> Report:
        own_features = (SAVES, HOLDS_TOWER) if self._target.spec.vision else (SAVES,)
        return replace(
            self._groups.add_to(report),
            staging=self._transaction.progress if self._transaction else None,
            features=(*report.features, *own_features),
            preparing=self._preparing.progress if self._preparing else None,
            error=self._why_stale if report.state == "stale" else None,
        )

    # Jobs

    async def run(self) -> None:
        while True:
            update = self._target.open_update()
            preparation = due_preparation(self._target, self._view)
            if not (update or preparation):
                self._prepared.clear()
            if not (update or preparation or self._member.needs_weights):
                await self._changed.wait()
                continue
            self.has_job = True
            with contextlib.suppress(Superseded):
                if update:
                    await self._take_part_in(update.id)
                elif preparation:
                    await self._prepare(preparation)
                else:
                    await self._catch_up()
            self._target.writers.next_turn()  # stops the threads of a job that was cut short
            self._groups.end_update()
            self._transaction = None
            self._preparing = None
            self._pending = None
            if preparation and self._target.open_update():
                continue  # readiness is withdrawn from now on, so tidying up must wait
            if update or not due_preparation(self._target, self._view):
                self._prepared.clear()
            self.has_job = False
            self._on_change()
            # A job leaves reference cycles behind. The collector is set to run so rarely that those
            # of hundreds of jobs would pile up. They are young, so this pass is a short one.
            gc.collect(generation=0)
            await in_thread(return_freed_memory)

    async def _take_part_in(self, update_id: int) -> None:
        transaction = Transaction(
            self._target, self._view, self._changed, update_id, self._groups, self._prepared
        )
        self._transaction = transaction
        self._pending = await transaction.stage(on_part=self._on_change)
        self._on_change()
        while transaction.is_wanted():
            await self._changed.wait()
        if self._member.intent.weights.generation == update_id:
            self._target.known_folders.remember(transaction.progress.shard_stamps)
        await self._wait_for_commit()

    async def _prepare(self, preparation: Preparation) -> None:
        self._preparing = Preparing(self._target, self._view, self._changed, preparation.id)
        await self._preparing.stage(self._prepared, on_progress=self._on_change)
        self._on_change()
        while self._preparing.is_wanted():
            await self._changed.wait()
        latest = self._view.snapshot.preparation
        if not (latest and latest.id == preparation.id and latest.result == "rejected"):
            self._target.known_folders.remember(self._preparing.shard_stamps)

    async def _catch_up(self) -> None:
        attempt = CatchUp(self._target, self._view, self._changed, self._member.intent.weights)
        try:
            self._pending = PendingCommit(attempt.weights, await attempt.fetch())
        except WeightsError as error:
            await self._stay_stale(attempt, str(error))
            return
        self._on_change()
        await self._wait_for_commit()
        if attempt.is_wanted() and not self._member.weights.same_tensors(attempt.weights):
            await self._stay_stale(attempt, self._why_stale or "the commit failed")
            return
        fields = {"version": attempt.weights.version, "peer": attempt.peer}
        log.info("caught up", extra={"fields": fields})

    async def _stay_stale(self, attempt: CatchUp, cause: str) -> None:
        reason = f"can't get weights {attempt.weights.version!r}: {cause}"
        if reason != self._why_stale:
            log.warning("stale", extra={"fields": {"reason": reason}})
        self._why_stale = reason
        self._failed_catch_ups += 1
        self._on_change()
        await attempt.back_off(self._failed_catch_ups)

    async def _wait_for_commit(self) -> None:
        while self._committing or self.commit_is_due:
            await self._changed.wait()

    # Commits

    def take_due_commit(self) -> PendingCommit | None:
        if not self.commit_is_due:
            return None
        self._committing = True
        return self._pending

    def committed(self, pending: PendingCommit) -> None:
        self._member.committed(pending.weights)
        self._pending = None
        self._committing = False
        self._why_stale = None
        self._failed_catch_ups = 0
        self._changed.notify()

    def lost_weights(self, cause: str) -> None:
        """If a commit was under way, it has failed."""
        self._member.committed(WeightsId(fingerprint="lost"))
        if self._committing:
            self._pending = None
            self._committing = False
        self._why_stale = cause
        self._changed.notify()

    @property
    def commit_is_due(self) -> bool:
        wanted = self._member.intent.weights
        return self._pending is not None and self._pending.weights.same_tensors(wanted)

    # Giving the live weights to a peer, or to a folder

    def can_export(self, weights: WeightsId) -> bool:
        return self._holds(weights) and bool(self._target.holder.exported)

    def export(self, weights: WeightsId, *, with_tower: bool) -> Iterator[bytes]:
        """To be gone through on a thread."""
        return stream_to_peer(self._live_tensors(weights, with_tower=with_tower))

    def save(self, weights: WeightsId, path: str) -> SavedFolder:
        """Runs on a thread, and raises WeightsError."""
        target = self._target
        if len(target.holder.exported) < len(target.spec.shapes):
            raise WeightsError(f"the {target.settings.engine} engine can't give its tensors")
        folder = folder_to_write(path, target.weights_root)
        live = self._live_tensors(weights, with_tower=True)
        try:
            saved = save_checkpoint(folder, live, target.spec, target.boot.folder)
        except OSError as error:
            raise WeightsError(f"can't save to {folder}: {error}") from error
        return SavedFolder(str(folder), saved.text, stamp_shards(folder), saved.vision)

    def _live_tensors(self, weights: WeightsId, *, with_tower: bool) -> Iterator[RawTensor]:
        holder = self._target.holder
        left_out = frozenset() if with_tower else self._target.spec.vision
        for name in sorted(set(holder.exported) - left_out):
            try:
                tensor = holder.export(name)
            except Exception:
                if self._holds(weights):  # or else a sleep has dropped them
                    raise
            # A commit may have begun at any point of the copy, so this is checked after it.
            if not self._holds(weights):
                raise WeightsError("the worker's weights changed meanwhile")
            yield tensor

    def _holds(self, weights: WeightsId) -> bool:
        # From another thread, the other order could miss a commit that ends between the two.
        return not self._committing and self._member.weights.same_tensors(weights)
