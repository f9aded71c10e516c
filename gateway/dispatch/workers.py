"""A gateway's workers: a link to each member, the model that they serve, and the readiness that follows."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from gateway.dispatch.link import WorkerLink
from gateway.text.codec import Codec
from readiness import rules
from readiness.records import Intent, Model, Report
from readiness.view import FleetView
from tidegate.protocol.model import ModelCard, TokenizerFiles


@dataclass(frozen=True, slots=True)
class ServedModel:
    card: ModelCard
    files: TokenizerFiles
    codec: Codec


class Workers:
    def __init__(self, view: FleetView, key: str | None) -> None:
        self.view = view
        self.links: dict[str, WorkerLink] = {}
        # Outlives the links, so that requests are still validated while no worker is up.
        self.model: ServedModel | None = None
        self.started = False
        # Requests that have no worker, by how to wake each.
        self.waiting: set[Callable[[], None]] = set()
        self.promised = 0  # choices in prefill that have yet to be given a decode worker
        self._key = key
        self._tokenizers: dict[str, tuple[TokenizerFiles, Codec]] = {}
        self._learning = asyncio.Lock()
        self._closing: set[asyncio.Task[None]] = set()
        self._cache_epoch = 0

    def on_read(self) -> None:
        view = self.view
        self.started |= view.trusted
        for id, report in view.snapshot.reports.items():
            if id not in self.links:
                self.links[id] = WorkerLink(
                    report, view, self._key, self._learn_model, self._on_change
                )
        for link in list(self.links.values()):
            # A worker that leaves in good order may still have its last tokens in transit.
            leaving = link.report is not None and link.report.state == "draining"
            if view.trusted and link.id not in view.snapshot.reports and not leaving:
                del self.links[link.id]
                self._closing.add(link.task)
                link.task.add_done_callback(self._closing.discard)
                link.close()

    def on_intent(self, intent: Intent) -> None:
        cache_epoch = max(intent.weights.generation, intent.reset_epoch, intent.recompute_epoch)
        if cache_epoch != self._cache_epoch:
            self._cache_epoch = cache_epoch
            for link in self.links.values():
                link.warmth.clear()
        self._on_change()

    async def tick(self) -> None:
        """Lets waiting requests see their deadlines."""
        while True:
            await self.view.changed.wait()
            self._wake_waiting()

    def serving(self, card: ModelCard, *, prefill: bool = False) -> list[WorkerLink]:
        """The workers that serve this model: those that decode, or else those that only prefill."""
        return [
            link
            for link in self.links.values()
            if link.report
            and link.report.state == "serving"
            and (link.report.role == "prefill") == prefill
            if link.card and link.card.digest == card.digest
        ]

    def members(self) -> list[Report]:
        """From Redis when it can be trusted to list them all, and otherwise from the live links."""
        if self.view.trusted:
            return list(self.view.snapshot.reports.values())
        return [link.report for link in self.links.values() if link.report]

    def why_unready(self) -> rules.Reason | None:
        if not self.started:
            return "starting"
        if reason := rules.why_unready(self.view.intent, self.members()):
            return reason
        return None if self.model and self.serving(self.model.card) else "no_workers"

    def _on_change(self) -> None:
        wanted = self.view.intent.model
        cards = [link.card for link in self.links.values() if link.report and link.card]
        if cards := [card for card in cards if Model(card.name, card.digest) == wanted]:
            # A request may move to any worker, so it must fit the smallest.
            card = dataclasses.replace(
                cards[-1], max_model_len=min(card.max_model_len for card in cards)
            )
            self.model = ServedModel(card, *self._tokenizers[card.digest])
        self._wake_waiting()

    def _wake_waiting(self) -> None:
        for wake in list(self.waiting):
            wake()

    async def _learn_model(
        self, card: ModelCard, fetch: Callable[[], Awaitable[TokenizerFiles]]
    ) -> None:
        async with self._learning:
            if card.digest not in self._tokenizers:
                files = await fetch()
                self._tokenizers[card.digest] = files, await asyncio.to_thread(Codec, files)
