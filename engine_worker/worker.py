"""The shell around a member: it takes commands, runs the engine loop, and reports."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from engine_worker.grammar import GrammarCompiler, GrammarError
from engine_worker.links import Link, Links
from engine_worker.loading import LoadedModel
from engine_worker.metrics import WorkerMetrics
from engine_worker.protocol import EndReason, Refusal, Submit
from engine_worker.scheduling.member import Member
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from engine_worker.weights.updater import Updater
from readiness import changes
from readiness.process.lifetime import Fatal
from readiness.process.worker_settings import WorkerSettings
from readiness.records import Intent, Model, Report
from readiness.view import BEATS_PER_LEASE, REDIS_ERRORS, FleetView

log = logging.getLogger("tidegate.worker")
T = TypeVar("T")


class Worker:
    def __init__(
        self,
        identity: Report,
        model: LoadedModel,
        steps: ThreadPoolExecutor,
        view: FleetView,
        settings: WorkerSettings,
    ) -> None:
        card = model.card
        self.model, self.view = model, view
        self.scheduler = Scheduler(
            model.blocks, card.max_model_len, settings.max_num_seqs, model.engine.max_num_batched_tokens
        )
        self.member = Member(
            self.scheduler,
            Model(card.name, card.digest),
            model.fingerprint,
            settings.max_waiting,
            self._on_end,
        )
        self.links = Links(self._on_link_closed)
        self.updater = Updater(identity.id, model, self.member, view, settings, self._wake_and_report)
        self.metrics = WorkerMetrics(identity.id, card.name, self.scheduler)
        self._identity, self._settings, self._steps = identity, settings, steps
        self._grammars = GrammarCompiler(model.tokenizer.tokenizer_json, card.vocab_size, card.eos_token_ids)
        self._compiling = ThreadPoolExecutor(2, "grammar")
        self._tasks: set[asyncio.Task[None]] = set()
        self._work = asyncio.Event()
        self._busy_since: float | None = None
        self._announced: Report | None = None
        self._left = False
        view.on_intent, view.on_read, view.report = self._on_intent, self._on_read, self._lease_report
        self._on_intent(view.intent)

    # Commands

    def greet(self, link: Link) -> None:
        link.send("intent", self.member.intent)
        link.send("beat", self.report(), len(self.scheduler.sequences))

    def command(self, link: Link, name: str, argument: Any) -> None:
        if name == "submit":
            self._submit(link, Submit.from_wire(argument))
        elif name in ("abort", "stop"):
            self.member.end([(link.id, key) for key in argument], "stop" if name == "stop" else "abort")

    def _submit(self, link: Link, submit: Submit) -> None:
        if refusal := self.member.refusal(submit):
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
            refusal = self.member.refusal(submit, len(sequences))  # a pause may have begun meanwhile
        except GrammarError as error:
            refusal = Refusal("invalid", f"the grammar is unusable: {error}", "grammar")
        if refusal:
            link.send("refused", submit.key, tuple(refusal))
            for sequence in sequences:
                self.scheduler.finish(sequence.id)
        else:
            self._accept(link, submit, sequences)

    def _accept(self, link: Link, submit: Submit, sequences: list[Sequence]) -> None:
        self.member.admit(sequences)
        self._work.set()
        link.send("accepted", submit.key)
        for other in self.links:
            if submit.marks and other is not link:
                other.send("warm", submit.marks)

    def _on_end(self, sequence: Sequence, reason: EndReason, stage: str) -> None:
        self.metrics.ended(sequence, reason, time.monotonic(), stage)
        self._work.set()  # a `wait` pause may now be drained
        if link := self.links.get(sequence.id[0]):
            link.send("end", sequence.id[1], reason)

    def _on_link_closed(self, link: str) -> None:
        self.member.end([id for id in self.scheduler.sequences if id[0] == link], "abort")

    # The engine loop

    async def run_engine(self) -> None:
        member, scheduler = self.member, self.scheduler
        while True:
            if due := self.updater.take_due():
                await self._on_steps_thread(due.staged.commit)
                self.updater.committed(due)
                del due
                continue  # the intent may have moved on meanwhile
            standing = (member.applied, member.frozen, member.may_sample)
            member.settle()
            if standing != (member.applied, member.frozen, member.may_sample):
                self._announce()
            self._work.clear()
            if member.may_sample and (chunks := scheduler.schedule()):
                weights = member.weights
                outputs = scheduler.complete(await self._on_steps_thread(self.model.engine.step, chunks))
                self.links.send_step(weights, outputs)
                self.metrics.stepped(outputs, time.monotonic())
                del chunks, outputs
            else:
                await self._work.wait()

    async def _on_steps_thread(self, call: Callable[..., T], *arguments: Any) -> T:
        self._busy_since = time.monotonic()
        result = await asyncio.get_running_loop().run_in_executor(self._steps, call, *arguments)
        self._busy_since = None
        return result

    @property
    def stuck(self) -> bool:
        return self._busy_for() > self._settings.step_timeout

    def _busy_for(self) -> float:
        return 0 if self._busy_since is None else time.monotonic() - self._busy_since

    # The fleet

    def report(self) -> Report:
        return self.updater.report(self.member.report(self._identity))

    def _lease_report(self) -> Report | None:
        foreign = self.member.intent.model not in (None, self.member.model)
        return None if self.stuck or self._left or foreign else self.report()

    def _on_intent(self, intent: Intent) -> None:
        # Before any effect of it, so that a gateway never sees a step from a future that it doesn't know.
        self.links.broadcast("intent", intent)
        self.member.adopt(intent)
        self.updater.on_intent()
        self._work.set()

    def _on_read(self) -> None:
        if self._identity.id not in self.view.snapshot.reports:
            self.member.absent_at = self.view.snapshot.now
            self._work.set()

    def _wake_and_report(self) -> None:
        self._work.set()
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
            if self._busy_for() > 2 * self._settings.step_timeout:
                raise RuntimeError(f"the engine has been in one step for {self._busy_for():.0f} s")
            self.links.close_silent(0 if self.stuck else self.view.lease)
            self.links.broadcast("beat", self.report(), len(self.scheduler.sequences))

    async def found_fleet(self) -> None:
        """Record the model if the fleet has none to keep, and leave if it keeps another."""
        member, fingerprint = self.member, self.model.fingerprint
        while True:
            if self.view.trusted and not member.current:
                with contextlib.suppress(changes.Refused):
                    intent = await self.view.record(
                        lambda fleet: changes.found(fleet, member.model, fingerprint)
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
            "waiting": len(scheduler.sequences) - len(scheduler.running),
            "kv_blocks_used": scheduler.pool.used,
            "kv_blocks": scheduler.pool.size,
            "prefilled_tokens": scheduler.totals.prefilled_tokens,
            "generated_tokens": scheduler.totals.generated_tokens,
        }
