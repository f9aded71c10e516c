"""The one owner of a request, from the end of its body to its last byte.

Links call the `on_` methods as lines arrive, and they pass output straight to the reply. The request's
own task wakes only to find a worker, to start the response and to end it. Every way out goes through
`_detach`, which queues the abort and awaits nothing.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

from engine_worker.protocol import ChoiceStart, Refusal, Submit
from gateway.dispatch import routing
from gateway.dispatch.choice import Choice
from gateway.dispatch.link import WorkerLink
from gateway.dispatch.plan import Plan
from gateway.dispatch.workers import ServedModel, Workers
from gateway.settings import GatewaySettings
from readiness.process.errors import ApiError

log = logging.getLogger("tidegate.request")

# Fresh keys for each attempt, so that what an earlier one still sends is dropped.
_keys = itertools.count(1)


class LiveRequest:
    plan: Plan
    model: ServedModel

    def __init__(self, ids: list[str], workers: Workers, settings: GatewaySettings) -> None:
        self.ids = ids
        self.choices: list[Choice] = []
        self.accepted = False
        self.aborted = False
        self.error: ApiError | None = None
        self.link: WorkerLink | None = None
        self.worker: str | None = None  # the last that it was sent to
        self.losses = self.handovers = 0
        self._workers, self._settings = workers, settings
        self._show: Callable[[list[Choice]], None] | None = None
        self._unfinished = 0
        self._fresh: dict[Choice, None] = {}  # with output that the reply hasn't seen
        self._submit_key = 0
        self._choice_keys: dict[Choice, int] = {}
        self._generation = 0
        self._accepted_epoch = 0
        self._refused_by: dict[str, Refusal] = {}
        self._homeless_since: float | None = None
        self._waker: asyncio.Future[None] | None = None

    # The request's task

    async def prepared(self, work: "asyncio.Future[Plan]") -> Plan:
        """Raises ApiError if the caller leaves first, and then work that has not begun never does."""
        work.add_done_callback(lambda _: self._wake())
        while not work.done() and not self.error:
            await self._sleep()
        if self.error and work.cancel():
            raise self.error
        return work.result()

    def begin(self, plan: Plan, model: ServedModel, show: Callable[[list[Choice]], None] | None) -> None:
        self.plan, self.model, self._show = plan, model, show
        self.choices = [Choice(plan, model.codec, index) for index in range(len(plan.prompts) * plan.n)]
        self._unfinished = len(self.choices)
        if self.aborted:  # while it was being tokenised
            self.abort()

    async def run(self, *, until_accepted: bool = False) -> None:
        """Keep the request on a worker until every choice has ended. Raises ApiError."""
        while not self.error and self._unfinished and not (until_accepted and self.accepted):
            if not self.link:
                self._place()
            if not self.error and self._unfinished:
                await self._sleep()
        # An error that follows acceptance belongs in the stream, after the output that preceded it.
        if self.error and not (until_accepted and self.accepted):
            raise self.error

    @property
    def open(self) -> bool:
        return not self.error and not self.aborted and (self._unfinished > 0 or not self.choices)

    def abort(self) -> None:
        """End every open choice with its partial output."""
        self.aborted = True
        self._detach()
        for choice in self.choices:
            if not choice.finish:
                choice.end("abort")
                self._finished(choice)
        self.flush()

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self._detach()

    def close(self) -> None:
        self._detach()
        self._show = None

    # Calls from the link

    def on_accepted(self) -> None:
        self._refused_by.clear()
        self._homeless_since = None
        if not self.accepted:
            self.accepted, self._accepted_epoch = True, self.link.epoch if self.link else 0
            if self._show:
                self._wake()

    def on_refused(self, refusal: Refusal) -> None:
        assert self.worker
        self._refused_by[self.worker] = refusal
        self._detach()
        if refusal.code == "paused" and self.accepted:
            self.abort()
        elif refusal.code == "paused":
            self.fail(ApiError(503, refusal.message, code="paused"))
        elif refusal.code == "invalid" and not self.accepted:
            params = {"grammar": self.plan.grammar_param, "prompt": self.plan.prompt_param}
            param = params.get(refusal.param or "", refusal.param)
            self.fail(ApiError(400, f"{param}: {refusal.message}", param))

    def on_output(self, choice: Choice, generation: int, version: str, output: list[Any]) -> None:
        self._generation = generation
        if version != choice.version and output[1] is not None:
            if choice in self._fresh:
                self.flush()  # a chunk never mixes labels
            choice.relabel(version)
        if len(output) == 2:
            choice.push(output[1])
        elif "error" in output[2]:
            self.flush()
            self.fail(ApiError(500, f"the engine failed this request: {output[2]['error']}"))
            return
        else:
            choice.push_with(output[1], output[2], self.model.card.eos_token_ids)
        self._fresh[choice] = None
        if choice.finish:
            self._finished(choice, in_engine=len(output) == 2 or "finish" not in output[2])

    def on_end(self, choice: Choice, reason: str) -> None:
        if reason == "moved":
            self.handovers += 1
            self._detach()
        else:
            choice.end(reason)
            self._finished(choice)
            self.flush()

    def on_lost(self) -> None:
        self.losses += 1
        self._detach()
        if self.losses > self._settings.max_moves:
            message = f"the request lost its worker {self.losses} times, which is more than --max-moves"
            self.fail(ApiError(502, message, code="worker_lost"))

    def flush(self) -> None:
        fresh, self._fresh = self._fresh, {}
        if fresh and self._show and not self.error:
            try:
                self._show(list(fresh))
            except Exception:  # this runs in the link's task, which serves other callers too
                log.exception("a reply could not be rendered")
                self.fail(ApiError(500, "internal error; the server's log has the cause"))

    # Inside

    def _place(self) -> None:
        workers, intent = self._workers, self._workers.view.intent
        if self.accepted and intent.abort_epoch > self._accepted_epoch:
            self.abort()  # a pause ended it while it was between workers
            return
        links = [link for link in workers.serving(self.model.card) if link.id not in self._refused_by]
        if links:
            self._submit(routing.choose(links, self.plan.marks))
            return
        refusals, self._refused_by = self._refused_by.values(), {}
        overloaded = next((refusal for refusal in refusals if refusal.code == "overloaded"), None)
        now = time.monotonic()
        if not self.accepted and (overloaded or intent.pause != "keep"):
            reason = "overloaded" if overloaded else workers.why_unready() or "no_workers"
            self.fail(
                ApiError(
                    503, overloaded.message if overloaded else f"no worker can serve: {reason}", code=reason
                )
            )
        elif intent.pause or self._homeless_since is None:
            self._homeless_since = now
        elif now - self._homeless_since >= self._settings.failover_timeout:
            message = (
                f"the request lost its worker, and none came within {self._settings.failover_timeout:g} s"
            )
            self.fail(ApiError(503, message, code="no_workers"))
        workers.waiting.add(self._wake)

    def _submit(self, link: WorkerLink) -> None:
        plan = self.plan
        self._workers.waiting.discard(self._wake)
        self.link, self.worker = link, link.id
        self._submit_key = link.last_chosen = next(_keys)
        link.submits[self._submit_key] = self
        starts = []
        for choice in self.choices:
            if not choice.finish:
                key = self._choice_keys[choice] = next(_keys)
                link.choices[key] = self, choice
                # Seeded, a prompt gets the same output in a list as alone. Unseeded, equal prompts differ.
                stream = choice.index % plan.n if plan.seeded else choice.index
                starts.append(ChoiceStart(key, choice.prompt, stream, choice.tokens[:]))
        link.submit(
            Submit(
                self._submit_key,
                plan.prompts,
                starts,
                plan.sampling,
                plan.priority,
                plan.cache_salt,
                self.accepted,
                self._generation,
                [mark for _, mark in plan.marks],
            )
        )

    def _finished(self, choice: Choice, in_engine: bool = False) -> None:
        self._fresh[choice] = None
        self._unfinished -= 1
        if self.link:
            key = self._choice_keys.pop(choice)
            if in_engine:  # a stop string, which the worker knows nothing of
                self.link.abort([key], "stop")
            else:
                del self.link.choices[key]
        if not self._unfinished:
            self._detach()

    def _detach(self) -> None:
        link, self.link = self.link, None
        if link:
            del link.submits[self._submit_key]
            link.abort(list(self._choice_keys.values()), "abort")
            self._choice_keys.clear()
        self._workers.waiting.discard(self._wake)
        self._wake()

    def _sleep(self) -> "asyncio.Future[None]":
        self._waker = asyncio.get_running_loop().create_future()
        return self._waker

    def _wake(self) -> None:
        if self._waker and not self._waker.done():
            self._waker.set_result(None)
