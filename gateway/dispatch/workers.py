"""A fleet's workers, as a gateway sees them: a link to each member, their model, and readiness."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import replace

import anyio

from gateway.dispatch.link import WorkerLink
from gateway.dispatch.placement import MissingAdapter, Policy
from gateway.dispatch.timeline import Pauses
from gateway.dispatch.worker_client import WorkerClient
from gateway.text.codec import NO_ADAPTERS, AdapterNames, Codec, ServedModel, codec_of
from readiness import rules
from readiness.changes import Snapshot
from readiness.changes.adapters import why_lost
from readiness.records import Intent, Model, Report
from readiness.view import FleetView
from tidegate.protocol.model import ModelCard, TokenizerFiles
from tidegate.runtime.errors import ApiError
from tidegate.runtime.redis_client import redis_timeout

# Reports of room within this time lead to one round of moves.
_BALANCE_SECONDS = 0.01


class Workers:
    def __init__(self, view: FleetView, key: str | None, policy: Policy) -> None:
        self.view = view
        self.policy = policy
        self.pauses = Pauses()
        self.links: dict[str, WorkerLink] = {}
        # It outlives the links, so that requests are still validated while no worker is up.
        self.model: ServedModel | None = None
        self.started = False  # it has seen a whole list of members
        self.waiting: set[Callable[[], None]] = set()  # wakes each request that has no worker
        self.promised = 0  # choices in prefill that have yet to be given a decode worker
        self.on_change: Callable[[], None] = lambda: None  # of the links, or of the model
        self._key = key
        self._tokenizers: dict[str, tuple[TokenizerFiles, Codec]] = {}  # by the model's digest
        self._learning = asyncio.Lock()
        self._cache_epoch = 0
        self.adapter_names = NO_ADAPTERS
        self._balance_is_due = False

    def served_model(self) -> ServedModel:
        if not self.model:
            raise ApiError(503, "no worker has loaded the model yet", code="no_workers")
        return self.model

    def serving(
        self, card: ModelCard, adapter: str | None = None, *, prefill: bool = False
    ) -> list[WorkerLink]:
        """The workers that serve this model: those that decode, or else those that only prefill.

        With an adapter's name, they are those that hold its newest generation.
        """
        links = [
            link
            for link in self.links.values()
            if link.report
            and link.report.state == "serving"
            and (link.report.role == "prefill") == prefill
            and link.card
            and link.card.digest == card.digest
        ]
        if not adapter:
            return links
        newest = self.view.intent.adapter_named(adapter)
        return [link for link in links if newest and link.report and link.report.holds(newest)]

    def why_nobody_holds(self, adapter: str, card: ModelCard) -> MissingAdapter | None:
        """None if a worker does, or if none serves at all."""
        newest = self.view.intent.adapter_named(adapter)
        if not newest:
            return MissingAdapter(adapter, is_unloaded=True)
        if self.serving(card, adapter) or not self.serving(card):
            return None
        return MissingAdapter(adapter, is_lost=why_lost(newest, self.members()) is not None)

    @property
    def take_adapters(self) -> bool:
        return any(report.adapters for report in self.view.snapshot.reports.values())

    def version_of(self, adapter: str | None) -> str | None:
        """The fleet's label for this adapter, or for the weights if there is none."""
        intent = self.view.intent
        newest = intent.adapter_named(adapter) if adapter else intent.weights
        return newest.version if newest else None

    def can_serve(self) -> bool:
        return self.started and self.model is not None and bool(self.serving(self.model.card))

    def missing_feature(self, needed: tuple[str, ...], card: ModelCard) -> str | None:
        """Why no worker can take a request. None if none serves, since an able one may yet come."""
        missing = [link.missing_feature(needed) for link in self.serving(card)]
        return missing[0] if missing and all(missing) else None

    async def refresh(self, most_seconds: float = math.inf) -> None:
        """Wait for a new read of Redis. If that is slow, the links' word will have to do."""
        if self.view.redis_up:
            with anyio.move_on_after(min(most_seconds, redis_timeout(self.view.lease))):
                await self.view.refresh()

    def members(self) -> list[Report]:
        """From Redis when it can be trusted to list them all, and otherwise from the live links."""
        if self.view.trusted:
            return list(self.with_linked(self.view.snapshot).reports.values())
        return [link.report for link in self.links.values() if link.report]

    def with_linked(self, fleet: Snapshot) -> Snapshot:
        """A worker that gets our traffic counts as a member, even while it has no lease."""
        linked = {link.id: link.report for link in self._links_in_use() if link.report}
        return replace(fleet, reports={**linked, **fleet.reports})

    def reports_to_vouch_for(self) -> list[Report]:
        return [link.report for link in self._links_in_use() if link.report and link.is_lively]

    def _links_in_use(self) -> list[WorkerLink]:
        """One that is draining, and has none of our requests, may have given up its lease."""
        return [link for link in self.links.values() if link.has_requests or not link.is_draining]

    def why_unready(self) -> rules.Reason | None:
        if not self.started:
            return "starting"
        if reason := rules.why_unready(self.view.intent, self.members()):
            return reason
        return None if self.can_serve() else "no_workers"

    async def wake_waiting_each_heartbeat(self) -> None:
        """Lets waiting requests see their deadlines."""
        while True:
            await self.view.next_cycle()
            self._wake_waiting()

    # From the view

    def on_read(self) -> None:
        view = self.view
        members = view.snapshot.reports
        for id, report in members.items():
            if id not in self.links:
                self.links[id] = WorkerLink(report, view, self._key, owner=self)
        if not view.trusted:
            return
        self.started = True
        for link in list(self.links.values()):
            # A live link is evidence of its own, and ends by itself if its worker falls silent.
            if link.id not in members and not link.report:
                del self.links[link.id]
                link.close()

    def on_intent(self, intent: Intent) -> None:
        cache_epoch = max(intent.weights.generation, intent.reset_epoch, intent.recompute_epoch)
        if cache_epoch != self._cache_epoch:
            self._cache_epoch = cache_epoch
            for link in self.links.values():
                link.affinity.clear()
        for link in self.links.values():
            if link.report and link.report.cut_off:
                link.send_intent()
        loaded = frozenset(adapter.name for adapter in intent.adapters)
        self.adapter_names = AdapterNames(loaded, frozenset(intent.unloaded_adapters))
        self.on_link_changed()
        # Until a `wait` pause has returned, requests go on.
        self.pauses.note(bool(intent.pause) and not intent.finishing, time.monotonic())

    # From the links

    async def learn_model(self, card: ModelCard, worker: WorkerClient) -> None:
        async with self._learning:
            known = self._tokenizers.get(card.digest)
            if known and self.serving(card):
                return
            # The digest leaves out the template, which may be another once every worker is new.
            files = await worker.tokenizer_files()
            if not known or files != known[0]:
                self._tokenizers[card.digest] = (files, await asyncio.to_thread(codec_of, files))

    def on_link_changed(self) -> None:
        linked = [link.card for link in self.links.values() if link.report and link.card]
        cards = [card for card in linked if Model(card.name, card.digest) == self.view.intent.model]
        if cards:
            # A request may move to any worker, so it must fit the smallest context.
            context = min(card.max_model_len for card in cards)
            # One with images goes only to workers that take them, so any of those will do.
            with_images = [card for card in cards if card.images]
            card = (with_images or cards)[-1]
            # Likewise for routed experts, which only a worker that decodes sends.
            able = [link.card for link in self.serving(card) if link.card] or cards
            experts = next(filter(None, (each.routed_experts for each in able)), None)
            card = replace(card, max_model_len=context, routed_experts=experts)
            files, codec = self._tokenizers[card.digest]
            self.model = ServedModel(card, files, codec, self.adapter_names)
        elif self.model:
            self.model = replace(self.model, adapters=self.adapter_names)
        members = self.view.snapshot.reports
        for link in self.links.values():
            if link.id not in members or (link.report and link.report.cut_off):
                self.view.wake()  # Redis won't tell us of this worker's changes
        self.on_change()
        self._wake_waiting()

    def on_room_changed(self) -> None:
        if not self._balance_is_due:
            self._balance_is_due = True
            asyncio.get_running_loop().call_later(_BALANCE_SECONDS, self._balance)

    def _balance(self) -> None:
        self._balance_is_due = False
        if self.model:
            draining = [link for link in self.links.values() if link.is_draining]
            _ask_for_backlogs(self.serving(self.model.card), draining)

    def _wake_waiting(self) -> None:
        for wake in list(self.waiting):
            wake()


def _ask_for_backlogs(serving: list[WorkerLink], draining: list[WorkerLink]) -> None:
    """Move requests that haven't started to workers with room.

    The gateway only asks. The worker knows which requests haven't started, and ends those as
    "requeued" in one go, so each starts exactly once. They then find a worker as any request does.
    """
    if not serving:
        return  # a draining worker had better finish its queue
    for link in draining:
        link.ask_back(_backlog(link))

    # Until each worker has reported its room, routing could send a request back.
    if any(link.room is None for link in serving):
        return
    # Room that is asked for twice would be filled twice, and the backlog would only change places.
    free = sum(max(0, link.room or 0) - link.asked_back for link in serving)
    for link in sorted(serving, key=_backlog, reverse=True):
        choices = min(free, _backlog(link))
        link.ask_back(choices)
        free -= choices


def _backlog(link: WorkerLink) -> int:
    """Other gateways may have the whole of it, and then they ask for it."""
    return max(0, -(link.room or 0) - link.asked_back) if link.has_requests else 0
