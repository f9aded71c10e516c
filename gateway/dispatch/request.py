"""A request from the end of its body to its last byte, as its own task sees it.

Its assignments keep its choices on workers, and its output takes in what those send. The task
wakes only to find a worker, to start the response and to end it. However the output ends, `_end`
then queues the aborts, and awaits nothing.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from gateway.dispatch import routing
from gateway.dispatch.assignment import Assignment
from gateway.dispatch.link import WorkerLink
from gateway.dispatch.output import RequestOutput, Show
from gateway.dispatch.placement import Placement
from gateway.dispatch.timeline import Timeline
from gateway.dispatch.vectors import Vectors
from gateway.dispatch.workers import Workers
from gateway.text.choice import Choice
from gateway.text.codec import ServedModel
from gateway.valid_request import ValidRequest, salted
from tidegate.runtime.errors import ApiError


class LiveRequest:
    def __init__(self, ids: list[str], *, pause_as_error: bool = False) -> None:
        self.ids = ids
        self.output = RequestOutput(ids[0], self._end, pause_as_error)
        self.timeline = Timeline(arrived_at=time.monotonic())
        self.fleet: str | None = None  # only a guess until it begins
        self.workers: Workers | None = None  # of its fleet, once its body has named a model
        self._aborted_in: tuple[str, ...] = ()  # the fleets whose aborts came before it began
        self.assignments: list[Assignment] = []
        # While another model could take it, it fails rather than wait for a worker.
        self.has_elsewhere_to_go: Callable[[], bool] | None = None
        self._wakeup: asyncio.Future[None] | None = None

    @property
    def links(self) -> list[WorkerLink]:
        return [link for assignment in self.assignments for link in assignment.links]

    @property
    def is_aborted(self) -> bool:
        return self.fleet in self._aborted_in

    def abort_if_of(self, fleet: str) -> None:
        """One that is still being parsed may be any fleet's, so it finds out when it begins."""
        if not self.workers:
            self._aborted_in += (fleet,)
        elif fleet == self.fleet:
            self.output.abort()

    async def unless_failed(self, work: asyncio.Future[Any]) -> None:
        """Wait for `work`, or raise if the request fails first. The work is then cancelled."""
        work.add_done_callback(lambda _: self._wake())
        while not work.done() and not self.output.error:
            await self._sleep()
        if self.output.error and work.cancel():
            raise self.output.error

    def begin(
        self,
        valid: ValidRequest,
        model: ServedModel,
        workers: Workers,
        show: Show | None,
        worker: str | None = None,
    ) -> None:
        """`show` is given the choices that have new output. A whole reply needs none.

        `worker` is asked first, if it serves.
        """
        self.fleet = valid.fleet
        self.workers = workers
        self.output.begin(valid, model, workers.view, show)
        self.timeline.dispatched_at = time.monotonic()
        self.timeline.pauses = workers.pauses
        if self.output.open and self.is_aborted:
            self.output.abort()
        if not self.output.open:
            return
        if valid.adapter and (adapter := workers.view.intent.adapter_named(valid.adapter)):
            valid = valid._replace(prefixes=salted(valid.prefixes, f"adapter {adapter.generation}"))
        if model.card.pooling:
            self.output.vectors = Vectors(model.card.pooling, self._compute_again)
        if worker:
            self._assign(valid, self.output.choices, worker)
        else:
            self._spread(valid, self.output.choices)

    def _compute_again(self, choices: list[Choice]) -> None:
        """Inputs whose vectors are of older weights than the others'."""
        assert self.output.vectors
        whole = self.output.valid
        valid = whole._replace(
            prompts=[whole.prompts[choice.prompt] for choice in choices],
            pooled=[whole.pooled[choice.prompt] for choice in choices],
        )
        accepted_at = self.assignments[0].placement.accepted_at
        self.assignments = []
        if self.output.vectors.holds_updates:
            self._assign(valid, choices, worker=None)
        else:
            self._spread(valid, choices)
        for assignment in self.assignments:  # so that no pause or full queue refuses them as new
            assignment.placement = Placement(accepted_at=accepted_at)
        self._wake()

    def _spread(self, valid: ValidRequest, choices: list[Choice]) -> None:
        """An assignment for each worker that should get some of the prompts."""
        assert self.workers
        card = self.output.model.card
        links = self.workers.serving(card, valid.adapter) if len(valid.prompts) > 1 else []
        if len(links) <= 1:
            self._assign(valid, choices, worker=None)
            return
        first = 0
        for link, count in routing.spread(links, len(valid.prompts), valid.n).items():
            images = valid.images[first : first + count]
            own = valid._replace(
                prompts=valid.prompts[first : first + count],
                prefixes=[] if first else valid.prefixes,
                images=images if any(images) else (),
                pooled=valid.pooled[first : first + count],
            )
            self._assign(own, choices[first * valid.n : (first + count) * valid.n], link.id)
            first += count

    def _assign(self, valid: ValidRequest, choices: list[Choice], worker: str | None) -> None:
        assert self.workers
        assignment = Assignment(
            valid, choices, worker, self.workers, self.output, self.timeline, self._wake
        )
        self.assignments.append(assignment)
        for choice in choices:
            self.output.listeners[choice.prompt] = assignment

    async def until_accepted(self) -> None:
        """Raises ApiError for a failure before then. A later one belongs in the stream."""
        while not self._is_accepted():
            if self.output.error:
                raise self.output.error
            if not self.output.open:
                return
            await self._place_or_wait()

    async def until_ended(self, before_last_output: Callable[[], None] = lambda: None) -> None:
        """Keep the request on a worker until every choice has finished. Raises ApiError.

        The last output is shown from here, so that it can share a write with the reply's end.
        """
        while self.output.open:
            await self._place_or_wait()
        before_last_output()
        self.output.flush(is_last=True)
        if self.output.error:
            raise self.output.error

    def close(self) -> None:
        self.output.close()
        self.assignments = []  # they refer back to the request

    def _is_accepted(self) -> bool:
        for assignment in self.assignments:
            if not assignment.placement.accepted:
                return False
        return bool(self.assignments)

    async def _place_or_wait(self) -> None:
        assert self.workers
        self.workers.waiting.discard(self._wake)
        for assignment in self.assignments:
            assignment.place_if_unplaced()
        has_elsewhere = self.has_elsewhere_to_go
        if has_elsewhere and self._wake in self.workers.waiting and has_elsewhere():
            self.output.fail(ApiError(503, "no worker can serve", code="no_workers"))
        if self.output.open:
            await self._sleep()

    def _end(self) -> None:
        for assignment in self.assignments:
            assignment.end()
        if self.workers:
            self.workers.waiting.discard(self._wake)
        self._wake()

    def _sleep(self) -> asyncio.Future[None]:
        self._wakeup = asyncio.get_running_loop().create_future()
        return self._wakeup

    def _wake(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)
