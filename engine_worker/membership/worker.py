"""The shell around a member: it takes commands from its links, and reports to the fleet."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from engine_worker.backends.grammar import GrammarCompiler, GrammarError
from engine_worker.backends.stepped.backend import Backend
from engine_worker.backends.stepped.loading import LoadedModel
from engine_worker.membership.links import Link, Links
from engine_worker.membership.member import Member
from engine_worker.membership.metrics import WorkerMetrics
from engine_worker.scheduling.scheduler import Output
from engine_worker.scheduling.sequence import Sequence
from engine_worker.updates.updater import Updater
from readiness import changes
from readiness.records import Intent, Model, Report, WeightsId
from readiness.view import BEATS_PER_LEASE, REDIS_ERRORS, FleetView
from tidegate.protocol.commands import Submit
from tidegate.protocol.messages import Refusal
from tidegate.protocol.sampling import EndReason
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.worker_settings import WorkerSettings

log = logging.getLogger("tidegate.worker")


class Worker:
    def __init__(
        self,
        identity: Report,
        model: LoadedModel,
        runner: Backend,
        view: FleetView,
        settings: WorkerSettings,
    ) -> None:
        card = model.card
        self.model, self.runner, self.view = model, runner, view
        self.scheduler = runner.scheduler
        self.member = Member(
            self.scheduler,
            Model(card.name, card.digest),
            model.fingerprint,
            settings.max_waiting,
            self._on_end,
        )
        self.links = Links(self._on_link_closed)
        self.updater = Updater(
            identity.id, model, self.member, view, settings, self._wake_and_report
        )
        self.metrics = WorkerMetrics(identity.id, card.name, self.scheduler, runner.handoffs)
        self._identity, self._settings = identity, settings
        self._grammars = GrammarCompiler(
            model.tokenizer.tokenizer_json, card.vocab_size, card.eos_token_ids
        )
        self._compiling = ThreadPoolExecutor(2, "grammar")
        self._tasks: set[asyncio.Task[None]] = set()
        self.work = asyncio.Event()
        self._withheld: Report | None = None
        self._standing = (0, False, False)
        self._announced: Report | None = None
        self._left = False
        self._paused_at = 0.0
        view.on_intent, view.on_read, view.report = (
            self._on_intent,
            self._on_read,
            self._lease_report,
        )
        self._on_intent(view.intent)

    # Commands

    def greet(self, link: Link) -> None:
        link.send("intent", self.member.intent)
        link.send("beat", self.report(), len(self.scheduler.sequences))

    def command(self, link: Link, name: str, argument: Any) -> None:
        if name == "submit":
            self._submit(link, Submit.from_wire(argument))
        elif name == "source":
            keys, url, generation = argument
            self.member.take_over([(link.id, key) for key in keys], url, generation)
            self.work.set()
        elif name in ("abort", "stop"):
            self.member.end(
                [(link.id, key) for key in argument], "stop" if name == "stop" else "abort"
            )

    def _submit(self, link: Link, submit: Submit) -> None:
        if refusal := self.member.refusal(submit) or self.runner.refusal(submit):
            link.send("refused", submit.key, tuple(refusal))
            return
        sequences = self.member.hold(link.id, submit, time.monotonic())
        if submit.sampling.grammar:
            task = asyncio.create_task(self._compile(link, submit, sequences))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        else:
            self._accept(link, submit, sequences)

    async def _compile(self, link: Link, submit: Submit, sequences: list[Sequence]) -> None:
        def compile_if_wanted() -> None:
            if submit.sampling.grammar and any(sequence.place == "held" for sequence in sequences):
                matchers = self._grammars.compile(*submit.sampling.grammar, len(sequences))
                for sequence, matcher in zip(sequences, matchers, strict=True):
                    sequence.grammar = matcher

        try:
            await asyncio.get_running_loop().run_in_executor(self._compiling, compile_if_wanted)
            refusal = self.member.refusal(
                submit, len(sequences)
            )  # a pause may have begun meanwhile
        except GrammarError as error:
            refusal = Refusal("invalid", f"the grammar is unusable: {error}", "grammar")
        if refusal:
            link.send("refused", submit.key, tuple(refusal))
            for sequence in sequences:
                self.scheduler.finish(sequence.id)
        else:
            self._accept(link, submit, sequences)

    def _accept(self, link: Link, submit: Submit, sequences: list[Sequence]) -> None:
        if submit.handoff != "take":
            self.member.admit(sequences)
            self.work.set()
        link.send("accepted", submit.key)
        for other in self.links:
            if submit.marks and other is not link:
                other.send("warm", submit.marks)

    def _on_end(self, sequence: Sequence, reason: EndReason, stage: str) -> None:
        self.metrics.ended(sequence, reason, time.monotonic(), stage)
        if self.runner.handoffs:
            self.runner.handoffs.cancel(sequence.id)
        self.work.set()  # a `wait` pause may now be drained
        if link := self.links.get(sequence.id[0]):
            link.send("end", sequence.id[1], reason)

    def _on_link_closed(self, link: str) -> None:
        self.member.end([id for id in self.scheduler.sequences if id[0] == link], "abort")

    # For the runner

    def settle(self) -> None:
        member = self.member
        member.settle()
        if self._standing != (standing := (member.applied, member.frozen, member.may_sample)):
            self._standing = standing
            self._announce()

    @contextlib.contextmanager
    def withholding_report(self) -> Iterator[None]:
        """For an engine that needs time to follow `settle`: until it has, the old standing is reported."""
        self._withheld = self.member.report(self._identity)
        try:
            yield
        finally:
            self._withheld = None
            self._announce()

    def emit(self, weights: WeightsId, outputs: list[Output]) -> None:
        self.links.send_step(weights, outputs)
        self.metrics.stepped(outputs, time.monotonic())

    # The fleet

    def report(self) -> Report:
        return self.updater.report(self._withheld or self.member.report(self._identity))

    def _lease_report(self) -> Report | None:
        foreign = self.member.intent.model not in (None, self.member.model)
        return None if not self.runner.healthy or self._left or foreign else self.report()

    def _on_intent(self, intent: Intent) -> None:
        # Before any effect of it, so that a gateway never sees a step from a future that it doesn't know.
        self.links.broadcast("intent", intent)
        self.member.adopt(intent)
        self.updater.on_intent()
        self.work.set()

    def _on_read(self) -> None:
        if self._identity.id not in self.view.snapshot.reports:
            self.member.absent_at = self.view.snapshot.now
            self.work.set()

    def _wake_and_report(self) -> None:
        self.work.set()
        self._announce()

    def _announce(self) -> None:
        if (report := self.report()) != self._announced:
            self._announced = report
            self.links.broadcast("beat", report, len(self.scheduler.sequences))
            self.view.wake()

    async def keep_links(self) -> None:
        """Independent of Redis, so that streams go on without it."""
        while True:
            await asyncio.sleep(self.view.lease / BEATS_PER_LEASE)
            self.links.close_silent(self.view.lease if self.runner.healthy else 0)
            self._expire_retained()
            self.links.broadcast("beat", self.report(), len(self.scheduler.sequences))

    def _expire_retained(self) -> None:
        """Only a backstop: a pull, an abort or a closed link frees them first."""
        now = time.monotonic()
        if self.member.intent.pause:
            self._paused_at = now
        oldest = now - self._settings.handoff_timeout
        self.member.end(
            [
                s.id
                for s in self.scheduler.retained
                if max(s.last_token_at, self._paused_at) < oldest
            ],
            "moved",
        )

    async def found_fleet(self) -> None:
        """Record the model if the fleet has none to keep, and leave if it keeps another."""
        member, fingerprint = self.member, self.model.fingerprint
        while True:
            if self.view.trusted and not member.current:
                with contextlib.suppress(changes.Refused):
                    intent = await self.view.record(
                        lambda fleet: changes.claim_fleet(fleet, member.model, fingerprint)
                    )
                    if intent.model and intent.model != member.model:
                        raise Fatal(
                            f"fleet {self._settings.fleet!r} serves {intent.model.name!r} "
                            f"({intent.model.digest}), "
                            f"not {member.model.name!r} ({member.model.digest}); choose another --fleet"
                        )
            await self.view.changed.wait()

    async def drain(self) -> None:
        """Leave routing, finish what can be finished in time, and hand the rest back."""
        log.info("draining", extra={"fields": {"choices": len(self.scheduler.sequences)}})
        self.member.draining = True
        self._wake_and_report()
        deadline = time.monotonic() + self._settings.drain_timeout
        await self.view.refresh()
        while self.scheduler.sequences and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        self.member.end(list(self.scheduler.sequences), "moved")
        self._left = True
        await self.view.refresh()  # so that no renewal is still on its way
        with contextlib.suppress(*REDIS_ERRORS):
            await self.view.store.leave(self._identity.id)

    def stats(self) -> dict[str, int]:
        scheduler = self.scheduler
        return {
            "pid": os.getpid(),
            "running": len(scheduler.running),
            "waiting": scheduler.queued,
            "retained": len(scheduler.retained),
            "kv_blocks_used": scheduler.pool.used,
            "kv_blocks": scheduler.pool.size,
            "prefilled_tokens": scheduler.totals.prefilled_tokens,
            "generated_tokens": scheduler.totals.generated_tokens,
        }
