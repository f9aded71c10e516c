"""A worker's pieces, wired together. It is its view's listener, and its backend's `Membership`."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace
from typing import cast

from engine_worker.checkpoints.config import read_raw_config
from engine_worker.membership.agreement import Agreement
from engine_worker.membership.backend import LoadedBackend
from engine_worker.membership.commands import CommandHandler, Constrain
from engine_worker.membership.links import Link, Links
from engine_worker.membership.member import Member
from engine_worker.membership.metrics import WorkerMetrics
from engine_worker.membership.reports import Reporter
from engine_worker.scheduling.queue import Output
from engine_worker.scheduling.sequence import Sequence
from engine_worker.updates.adapter_jobs import AdapterJobs
from engine_worker.updates.adapter_reader import AdapterReader
from engine_worker.updates.groups import BroadcastGroups
from engine_worker.updates.target import UpdateTarget
from engine_worker.updates.updater import Updater
from engine_worker.updates.uploads import Uploads
from readiness.records import Intent, MemoryState, Model, Report, Role, WeightsId
from readiness.store import REDIS_ERRORS, Store
from readiness.view import FleetListener, FleetView, Trust
from tidegate.protocol.commands import MAX_RUNNING
from tidegate.protocol.experts import ROUTED_EXPERTS
from tidegate.protocol.images import IMAGES
from tidegate.protocol.messages import Ended, NewIntent
from tidegate.protocol.sampling import EndReason
from tidegate.runtime.worker_settings import WorkerSettings

log = logging.getLogger("tidegate.worker")

_DRAIN_POLL_SECONDS = 0.05


class Worker(FleetListener):
    def __init__(
        self,
        id: str,
        url: str,
        loaded: LoadedBackend,
        constrain: Constrain,
        store: Store,
        trust: Trust,
        settings: WorkerSettings,
    ) -> None:
        card = loaded.card
        self.id = id
        self.loaded = loaded
        self.boot_config = read_raw_config(loaded.boot.folder)
        self.view = FleetView(store, trust, listener=self)
        backend = self.backend = loaded.make_backend(self)
        self.uploads = Uploads(settings.worker_key)
        self.adapter_jobs = None
        if settings.enable_lora:
            reader = AdapterReader(loaded.weight_holder, loaded.spec, settings, self.uploads)
            self.adapter_jobs = AdapterJobs(id, reader, self.view, self._wake_and_announce)
        self.member = Member(
            backend.queue,
            Model(card.name, card.digest),
            loaded.boot.fingerprint,
            settings.max_waiting,
            on_end=self._on_end,
            sleep_obstacle=loaded.sleep_obstacle,
            adapters=self.adapter_jobs.held if self.adapter_jobs else None,
        )
        self.member.weights = replace(self.member.weights, tower=loaded.boot.tower)
        self.links = Links(on_close=self._on_link_closed)
        self.commands = CommandHandler(self.member, backend, self.links, constrain, card.vocab_size)
        self.metrics = WorkerMetrics(id, loaded, backend, settings.engine)

        passthrough = backend.passthrough
        device = loaded.weight_holder.device if settings.device == "auto" else settings.device
        target = UpdateTarget(
            id, self.member, loaded.weight_holder, loaded.spec, passthrough, settings, loaded.boot
        )
        groups = BroadcastGroups(id, device, passthrough, on_change=self._wake_and_announce)
        self.updater = Updater(target, groups, self.view, on_change=self._wake_and_announce)

        ranks = passthrough.ranks if passthrough else 0
        identity = Report(id, url, cast(Role, settings.role), vllm_ranks=ranks)
        features = identity.features + backend.features + ((IMAGES,) if card.images else ())
        features += (ROUTED_EXPERTS,) if card.routed_experts else ()
        identity = replace(identity, features=(*features, MAX_RUNNING))
        self.agreement = Agreement(id, loaded, self.view, settings)
        self.reporter = Reporter(
            identity, self.member, self.updater, backend, self.links, self.view, self.agreement
        )
        self._last_settled = (0, False, False)

        # What the backend may ask, where one piece has the whole answer.
        self.end = self.member.end
        self.doubt_memory = self.member.memory.doubt
        self.take_due_commit = self.updater.take_due_commit
        self.committed = self.updater.committed
        self.lost_weights = self.updater.lost_weights
        self.withholding_report = self.reporter.withholding
        self.health_changed = self.view.wake

    async def drain(self, timeout: float) -> None:
        """Leave routing, finish what can be finished in time, and hand the rest back."""
        sequences = self.member.queue.sequences
        log.info("draining", extra={"fields": {"choices": len(sequences)}})
        self.member.states.handle("exit")
        self._wake_and_announce()
        deadline = time.monotonic() + timeout
        await self.view.refresh()
        while (sequences or self.links.has_backlog) and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        self.member.end(list(sequences), "moved")

        # A renewal that was still on its way would bring the lease back, so wait one more cycle.
        self.reporter.stop_renewing()
        await self.view.refresh()
        with contextlib.suppress(*REDIS_ERRORS):
            await self.view.store.leave(self.id)

    def _wake_and_announce(self) -> None:
        self.backend.wake()
        self.reporter.announce()

    # For the view

    def own_report(self) -> Report | None:
        return self.reporter.report_for_lease()

    def on_intent(self, intent: Intent) -> None:
        # This goes first. Otherwise a gateway could see the effects of an intent that it lacks.
        self.links.broadcast(NewIntent(intent))
        if intent.is_as_booted and intent.weights.same_fingerprints(self.weights):
            self.member.weights = replace(self.weights, generation=intent.weights.generation)
        self.member.adopt(intent, drained=self.id in intent.drained)
        self.updater.on_intent()
        if self.adapter_jobs:
            self.adapter_jobs.on_intent()
        self.backend.wake()

    def on_read(self) -> None:
        self.reporter.send_room()  # a gateway's own count of it drifts
        self.updater.on_read()
        if self.member.note_snapshot(self.reporter.report(), self.view.snapshot, self.view.trusted):
            self.backend.wake()

    # For the backend

    @property
    def weights(self) -> WeightsId:
        return self.member.weights

    @property
    def may_sample(self) -> bool:
        return self.member.may_sample

    @property
    def paused(self) -> bool:
        return bool(self.member.intent.pause)

    @property
    def current(self) -> bool:
        return self.member.current

    @property
    def is_steady(self) -> bool:
        return self.member.is_steady and not self.updater.commit_is_due

    def settle(self) -> None:
        had_adapter_news = self.member.has_adapter_news
        self.member.settle(can_report=self.view.redis_up)
        self.reporter.room_may_have_changed()
        # This runs before every step, and building a report only to compare it would show.
        settled = (self.member.applied, self.member.frozen, self.member.may_sample)
        if settled != self._last_settled or had_adapter_news:
            self._last_settled = settled
            self.reporter.announce()

    def emit(self, weights: WeightsId, outputs: list[Output]) -> None:
        self.links.send_step(weights, outputs)
        self.metrics.stepped(outputs, time.monotonic())

    def take_due_memory(self) -> MemoryState | None:
        return self.member.take_due_memory(staging_in_use=self.updater.has_job)

    def memory_changed(self, error: str | None) -> None:
        memory = self.member.memory
        is_new = error != memory.error
        memory.end_change(error)
        if not error:
            log.info("memory", extra={"fields": {"depth": memory.state.name.lower()}})
        elif is_new:
            log.warning("a sleep or a wake failed", extra={"fields": {"cause": error}})
        self.updater.on_intent()
        self.reporter.announce()

    # Endings

    def _on_end(self, sequence: Sequence, reason: EndReason, stage: str) -> None:
        self.metrics.ended(sequence, reason, time.monotonic(), stage)
        self.backend.forget(sequence.id)
        self.commands.image_files.forget(sequence.id)
        self.backend.wake()  # a `wait` pause may have nothing left to wait for
        link_id, key = sequence.id
        link = self.links.get(link_id)
        if link:
            link.backlogs.send(key, Ended(key, reason))

    def _on_link_closed(self, link: Link) -> None:
        self.member.end([id for id in self.member.queue.sequences if id[0] == link.id], "abort")
