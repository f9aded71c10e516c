"""The one owner of a request, from the end of its body to its last byte.

Links call the `on_` methods as lines arrive, and they pass output straight to the reply. The request's
own task wakes only to find a worker, to start the response and to end it. Every way out goes through
`_detach`, which queues the abort and awaits nothing.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, Literal

from gateway.dispatch import routing
from gateway.dispatch.choice import Choice
from gateway.dispatch.link import WorkerLink, new_key
from gateway.dispatch.remote_prefill import RemotePrefill
from gateway.dispatch.workers import ServedModel, Workers
from gateway.settings import GatewaySettings
from gateway.valid_request import ValidRequest
from tidegate.protocol.commands import ChoiceStart, Submit
from tidegate.protocol.messages import Refusal
from tidegate.runtime.errors import ApiError

log = logging.getLogger("tidegate.request")

# A decode worker computes the last block of a prompt itself, so a shorter one has nothing to hand off.
_BLOCK_TOKENS = 16


class LiveRequest:
    plan: ValidRequest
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
        self._context: RemotePrefill | None = None  # at most one, before the first token
        self._awaits_source = False
        self._promised = 0
        self._generation = 0
        self._accepted_epoch = 0
        self._refused_by: dict[str, Refusal] = {}
        self._homeless_since: float | None = None
        self._waker: asyncio.Future[None] | None = None

    # The request's task

    async def prepared(self, work: "asyncio.Future[ValidRequest]") -> ValidRequest:
        """Raises ApiError if the caller leaves first, and then work that has not begun never does."""
        work.add_done_callback(lambda _: self._wake())
        while not work.done() and not self.error:
            await self._sleep()
        if self.error and work.cancel():
            raise self.error
        return work.result()

    def begin(
        self, plan: ValidRequest, model: ServedModel, show: Callable[[list[Choice]], None] | None
    ) -> None:
        self.plan, self.model, self._show = plan, model, show
        self.choices = [
            Choice(plan, model.codec, index) for index in range(len(plan.prompts) * plan.n)
        ]
        self._unfinished = len(self.choices)
        if self.aborted:  # while it was being tokenised
            self.abort()

    async def run(self, *, until_accepted: bool = False) -> None:
        """Keep the request on a worker until every choice has ended. Raises ApiError."""
        while not self.error and self._unfinished and not (until_accepted and self.accepted):
            if not self.link and not (self._context and not self._context.done):
                self._place()
            if not self.error and self._unfinished:
                await self._sleep()
        # An error that follows acceptance belongs in the stream, after the output that preceded it.
        if self.error and not (until_accepted and self.accepted):
            raise self.error

    @property
    def links(self) -> list[WorkerLink]:
        return [link for link in (self.link, self._context and self._context.link) if link]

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
        assert self.link
        self._refused_by.clear()
        self._homeless_since = None
        self._on_verdict(self.link, None)
        if self._awaits_source:
            if not self._context:
                self._start_context()
            self._give_source()

    def on_refused(self, refusal: Refusal) -> None:
        link = self.link
        assert link
        self._refused_by[link.id] = refusal
        self._leave_decoder()
        self._on_verdict(link, refusal)

    def _on_verdict(self, link: WorkerLink, refusal: Refusal | None) -> None:
        """From the decode worker or from the prefill worker, whichever is asked first."""
        if not refusal:
            if not self.accepted:
                self.accepted, self._accepted_epoch = True, link.epoch
                if self._show:
                    self._wake()
        elif refusal.code == "paused" and self.accepted:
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
            if self._context:
                self._context.close()  # in case the pull failed, and left its blocks there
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
            self._leave_decoder()
        else:
            choice.end(reason)
            self._finished(choice)
            self.flush()

    def on_lost(self) -> None:
        self.losses += 1
        self._leave_decoder()
        if self.losses > self._settings.max_moves:
            message = (
                f"the request lost its worker {self.losses} times, which is more than --max-moves"
            )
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
        links = [
            link for link in workers.serving(self.model.card) if link.id not in self._refused_by
        ]
        if links:
            self._workers.waiting.discard(self._wake)
            hands_off = not self._context and bool(self._prefill_links())
            if hands_off and self._settings.handoff_order == "context-first" and self._fits(links):
                self._promise(self._unfinished)
                self._start_context()
            else:
                self._submit(
                    routing.choose(links, self.plan.marks),
                    hands_off or bool(self._context and not self._has_tokens()),
                )
            return
        refusals, self._refused_by = self._refused_by.values(), {}
        if refusals and all(refusal.code == "invalid" for refusal in refusals):
            message = f"no worker can continue the request: {next(iter(refusals)).message}"
            self.fail(ApiError(502, message, code="worker_lost"))
            return
        overloaded = next((refusal for refusal in refusals if refusal.code == "overloaded"), None)
        now = time.monotonic()
        if not self.accepted and (overloaded or intent.pause != "keep"):
            reason = "overloaded" if overloaded else workers.why_unready() or "no_workers"
            self.fail(
                ApiError(
                    503,
                    overloaded.message if overloaded else f"no worker can serve: {reason}",
                    code=reason,
                )
            )
        elif intent.pause or self._homeless_since is None:
            self._homeless_since = now
        elif now - self._homeless_since >= self._settings.failover_timeout:
            message = f"the request lost its worker, and none came within {self._settings.failover_timeout:g} s"
            self.fail(ApiError(503, message, code="no_workers"))
        workers.waiting.add(self._wake)

    def _submit(self, link: WorkerLink, takes_over: bool) -> None:
        plan, self._awaits_source = self.plan, takes_over
        self.link, self.worker = link, link.id
        self._promise(0)
        self._submit_key = link.last_chosen = new_key()
        link.submits[self._submit_key] = self
        starts = []
        for choice in self.choices:
            if not choice.finish:
                key = self._choice_keys[choice] = new_key()
                link.choices[key] = self, choice
                # Seeded, a prompt gets the same output in a list as alone. Unseeded, equal prompts differ.
                stream = choice.index % plan.n if plan.seeded else choice.index
                starts.append(ChoiceStart(key, choice.prompt, stream, choice.tokens[:]))
        link.submit(self._message(self._submit_key, starts, "take" if takes_over else None))

    def _message(
        self, key: int, starts: list[ChoiceStart], handoff: Literal["take"] | None
    ) -> Submit:
        plan, marks = self.plan, [mark for _, mark in self.plan.marks]
        return Submit(
            key,
            plan.prompts,
            starts,
            plan.sampling,
            plan.priority,
            plan.cache_salt,
            self.accepted,
            self._generation,
            marks,
            handoff,
        )

    def _fits(self, links: list[WorkerLink]) -> bool:
        """Once a prefill worker has accepted it, no decode worker can refuse it as overload."""
        room = sum(max(0, link.card.capacity - link.load) for link in links if link.card)
        return self._workers.promised + self._unfinished <= room

    def _promise(self, choices: int) -> None:
        self._workers.promised += choices - self._promised
        self._promised = choices

    def _has_tokens(self) -> bool:
        return any(choice.tokens for choice in self.choices)

    def _prefill_links(self) -> list[WorkerLink]:
        plan = self.plan
        if (
            len(plan.prompts) > 1
            or len(plan.prompts[0]) <= _BLOCK_TOKENS
            or not plan.sampling.max_tokens
        ):
            return []
        links = self._workers.serving(self.model.card, prefill=True)
        return [] if links and self._has_tokens() else links

    def _start_context(self) -> None:
        if links := self._prefill_links():
            link, message = routing.choose(links, self.plan.marks), self._message(0, [], None)
            self._context = RemotePrefill(
                link, message, self.choices, self._on_verdict, self._on_context_done
            )

    def _on_context_done(self, aborted: bool) -> None:
        if aborted and self.open:
            self.abort()
        elif self.link:
            self._give_source()
        else:
            self._wake()

    def _give_source(self) -> None:
        context = self._context
        if self.link and self._awaits_source and (not context or context.done):
            self._awaits_source = False
            source, generation = (context.source, context.generation) if context else (None, 0)
            self.link.give_source(list(self._choice_keys.values()), source, generation)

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
        if self._context:
            self._context.close()
            self._promise(0)
        self._leave_decoder()

    def _leave_decoder(self) -> None:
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
