"""Brings a worker's weights into line with the intent: it stages updates, and catches up when stale.

Everything here happens beside the live weights. It ends in an offer, which the engine loop commits
between two steps if, and only if, the intent names exactly those weights. A rollback is just the
offer being dropped. The one exception is vLLM's own transfer: see in_place.py.
"""

import asyncio
import contextlib
import logging
import random
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TypeVar

import orjson

from engine_worker.backends.stepped.loading import LoadedModel
from engine_worker.checkpoints.files import read_update
from engine_worker.checkpoints.tensor import RawTensor, WeightsError
from engine_worker.engines.interface import StagedWeights
from engine_worker.membership.member import Member
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.sources import tensor_stream as stream
from engine_worker.updates.sources.broadcast import Membership
from engine_worker.updates.sources.in_place import InPlace
from engine_worker.updates.sources.peer import read_peer
from readiness.records import Report, Update, UpdateProgress, WeightsId
from readiness.view import FleetView
from tidegate.runtime.threads import in_thread, return_freed_memory
from tidegate.runtime.wakeup import Signal
from tidegate.runtime.worker_settings import WorkerSettings

log = logging.getLogger("tidegate.weights")
T = TypeVar("T")
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Offer:
    generation: int
    fingerprint: str
    staged: StagedWeights

    def matches(self, weights: WeightsId) -> bool:
        return (self.generation, self.fingerprint) == (weights.generation, weights.fingerprint)


class _Superseded(Exception):
    """The intent has moved on, and the work in hand is no longer wanted."""


class Updater:
    def __init__(
        self,
        id: str,
        model: LoadedModel,
        member: Member,
        view: FleetView,
        settings: WorkerSettings,
        on_change: Callable[[], None],
    ) -> None:
        self.changed = Signal()
        self.in_place: InPlace | None = None
        self._id, self._model, self._member, self._view, self._on_change = (
            id,
            model,
            member,
            view,
            on_change,
        )
        self._key = settings.worker_key
        self._root = Path(settings.weights_root) if settings.weights_root else None
        self._group = Membership(
            id, settings.device if settings.device != "auto" else model.engine.device, on_change
        )
        self._staging: UpdateProgress | None = None
        self._offer: Offer | None = None
        self._committing = False
        self._error: str | None = None
        self._failures = 0

    def report(self, base: Report) -> Report:
        error = self._error if base.state == "stale" else None
        return replace(
            base,
            staging=self._staging,
            group=self._group.group,
            group_error=self._group.error,
            error=error,
        )

    def on_intent(self) -> None:
        self._group.follow(self._member.intent.group, self.in_place)
        self.changed.notify()

    def take_due(self) -> Offer | None:
        if self._offer and self._offer.matches(self._member.intent.weights):
            self._committing = True
            return self._offer
        return None

    def committed(self, offer: Offer) -> None:
        self._member.committed(WeightsId(offer.generation, fingerprint=offer.fingerprint))
        self._offer, self._committing, self._error, self._failures = None, False, None, 0
        self.changed.notify()

    def lost(self, reason: str) -> None:
        """The engine's weights are no longer any that the fleet knows, and a commit in hand has failed."""
        self._member.committed(WeightsId(fingerprint="lost"))
        if self._committing:
            self._offer, self._committing = None, False
        self._error = reason
        self.changed.notify()

    def can_export(self, weights: WeightsId) -> bool:
        return (
            self._member.holds(weights)
            and not self._committing
            and bool(self._model.engine.exported)
        )

    def export(self, weights: WeightsId) -> Iterator[bytes]:
        for name in sorted(self._model.engine.exported):
            tensor = self._model.engine.export(name)
            # Checked after the copy, and `_committing` first: a commit may have begun at any point of it.
            if self._committing or not self._member.holds(weights):
                yield stream.notice("the peer's weights changed")
                return
            yield stream.header(tensor)
            for at in range(0, len(tensor.data), _PIECE_BYTES):
                yield tensor.data[at : at + _PIECE_BYTES].tobytes()

    async def run(self) -> None:
        member = self._member
        while True:
            if update := self._my_update():
                job = self._stage_update(update.id)
            elif member.intent.model == member.model and not member.current and not member.draining:
                job = self._catch_up(member.intent.weights)
            else:
                await self.changed.wait()
                continue
            with contextlib.suppress(_Superseded):
                await job
            self._staging = self._offer = None
            self._on_change()
            await in_thread(return_freed_memory)

    def _my_update(self) -> Update | None:
        update = self._member.intent.update
        return update if update and self._id in update.members else None

    async def _stage_update(self, id: int) -> None:
        def still_open() -> bool:
            return (update := self._my_update()) is not None and update.id == id

        try:
            await self._stage_parts(id, still_open)
        except _Superseded:
            raise
        except Exception as error:
            rejected = isinstance(error, WeightsError)
            self._staging = UpdateProgress(id, error=_describe(error), rejected=rejected)
            self._on_change()
        while still_open():
            await self.changed.wait()
        await self._await_commit()

    async def _stage_parts(self, id: int, still_open: Callable[[], bool]) -> None:
        stage = UpdateChecker(self._model.engine, self._model.spec)
        self._staging = UpdateProgress(id, total=len(stage.shapes))
        while (update := self._my_update()) and update.id == id:
            if self._staging.parts < len(update.parts):
                await self._stage_part(stage, update, self._staging.parts, still_open)
                self._staging = replace(
                    self._staging, parts=self._staging.parts + 1, tensors=len(stage.hashes)
                )
                self._on_change()
            elif update.commit:
                in_place = self.in_place if any(part.raw for part in update.parts) else None
                fingerprint = stage.seal(partial=update.partial and not in_place)
                if in_place:
                    self._offer = Offer(
                        id, fingerprint, await self._while(still_open, in_place.finish())
                    )
                # Part of a model is no use on top of the wrong weights; this worker will ask a peer.
                elif self._member.current or not stage.missing():
                    await self._while(still_open, in_thread(stage.staged.prepare))
                    self._offer = Offer(id, fingerprint, stage.staged)
                self._staging = replace(self._staging, fingerprint=fingerprint)
                self._on_change()
                return
            else:
                await self.changed.wait()

    async def _stage_part(
        self, stage: UpdateChecker, update: Update, index: int, wanted: Callable[[], bool]
    ) -> None:
        part = update.parts[index]
        if part.path is not None:
            await self._fill(stage, read_update(part.path, self._model.spec, self._root), wanted)
            return
        try:
            for tensor in part.tensors:
                stage.check(tensor.name, tensor.shape)
            if part.raw and self.in_place:
                await self._while(
                    wanted, self.in_place.write(orjson.loads(part.raw), first=not index)
                )
                for tensor in part.tensors:
                    stage.count_unseen(tensor.name, update.id)
            else:
                await self._fill(stage, self._group.receive(part.tensors), wanted)
        except Exception:
            self._group.abandon()
            raise

    async def _catch_up(self, weights: WeightsId) -> None:
        def wanted() -> bool:
            now = self._member.intent.weights
            same = (now.generation, now.fingerprint) == (weights.generation, weights.fingerprint)
            return same and not self._my_update()

        await self._view.refresh()
        failures = [] if (peers := self._peers(weights)) else ["no peer holds them"]
        for peer in [*peers[:2], None]:
            try:
                self._offer = await self._fetch(weights, peer, wanted)
            except _Superseded:
                raise
            except Exception as error:  # a worker that exits could not be recovered by an update
                failures.append(
                    f"{f'peer {peer.id}' if peer else 'their source'}: {_describe(error)}"
                )
            else:
                self._on_change()
                await self._await_commit()
                if wanted() and not self._member.holds(weights):
                    failures = [self._error or "the commit failed"]
                    break
                log.info(
                    "caught up",
                    extra={"fields": {"version": weights.version, "peer": peer and peer.id}},
                )
                return
        reason = f"can't get weights {weights.version!r}: {'; '.join(failures)}"
        if reason != self._error:
            log.warning("stale", extra={"fields": {"reason": reason}})
        self._error, self._failures = reason, self._failures + 1
        self._on_change()
        # Reading a whole checkpoint again is costly, so back off; a peer that appears is tried at once.
        for _ in range(2 ** min(self._failures, 6)):
            await self._while(wanted, asyncio.sleep(self._view.lease / 5))
            if {peer.id for peer in self._peers(weights)} - {peer.id for peer in peers}:
                return

    def _peers(self, weights: WeightsId) -> list[Report]:
        reports = self._view.snapshot.reports.values()
        peers = [
            r
            for r in reports
            if r.state != "stale" and r.generation == weights.generation and r.id != self._id
        ]
        return random.sample(peers, len(peers))

    async def _fetch(
        self, weights: WeightsId, peer: Report | None, wanted: Callable[[], bool]
    ) -> Offer:
        model = self._model
        stage = UpdateChecker(model.engine, model.spec)
        if peer:
            names = model.engine.exported or stage.shapes
            await self._fill(stage, read_peer(peer.url, self._key, weights, names), wanted)
        elif weights.sources:
            await self._fill(
                stage,
                chain(*(read_update(p, model.spec, self._root) for p in weights.sources)),
                wanted,
            )
            if stage.seal(partial=False) != weights.fingerprint:
                raise WeightsError(f"{', '.join(weights.sources)} has changed since the update")
        else:
            raise WeightsError("they did not come from a complete checkpoint")
        await self._while(wanted, in_thread(stage.staged.prepare))
        return Offer(weights.generation, weights.fingerprint, stage.staged)

    async def _await_commit(self) -> None:
        while self._committing or (
            self._offer and self._offer.matches(self._member.intent.weights)
        ):
            await self.changed.wait()

    async def _fill(
        self, stage: UpdateChecker, tensors: Iterable[RawTensor], wanted: Callable[[], bool]
    ) -> None:
        loop, stopped = asyncio.get_running_loop(), threading.Event()

        def progressed() -> None:
            # Not announced: the next heartbeat carries it.
            if self._staging and not stopped.is_set():
                self._staging = replace(
                    self._staging, tensors=len(stage.hashes), progressed_at=self._view.snapshot.now
                )

        def fill() -> None:
            for tensor in tensors:
                if stopped.is_set():
                    return
                stage.add(tensor)
                loop.call_soon_threadsafe(progressed)

        try:
            await self._while(wanted, in_thread(fill))
        finally:
            stopped.set()

    async def _while(self, wanted: Callable[[], bool], work: Awaitable[T]) -> T:
        """The result of `work`, unless the intent stops wanting it first."""
        future = asyncio.ensure_future(work)
        future.add_done_callback(lambda _: self.changed.notify())
        while wanted():
            if future.done():
                return future.result()
            await self.changed.wait()
        future.add_done_callback(_forget)
        raise _Superseded


def _describe(error: Exception) -> str:
    """Fit for a report, although a file's name may be any bytes."""
    text = str(error) if isinstance(error, WeightsError) else f"{type(error).__name__}: {error}"
    return text.encode(errors="backslashreplace").decode()[:1000]


def _forget(abandoned: "asyncio.Future[T]") -> None:
    if not abandoned.cancelled():
        abandoned.exception()  # a failure that nobody needs any more is not worth a warning
    # Its thread holds the staged tensors until it has quite ended.
    asyncio.get_running_loop().call_later(0.5, in_thread, return_freed_memory)
