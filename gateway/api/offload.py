"""Where a body is parsed, so that no body stalls other streams, other bodies or the probes.

A small one is parsed on the event loop, which is cheaper than a hand-over. A middling one goes to a
thread, since the tokenizer releases the interpreter. A large one goes to a child process, since the
JSON parser and the validator don't.

Size is only a guess at cost: a template may be quadratic in the messages. So the loop and the
threads give a job a little processor time, after which it starts again in the next place.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

from gateway.api.fair_slots import FairSlots, FairThreads
from gateway.api.image_lookup import look_up
from gateway.api.parsing_child import Job, ParsingChild, run_job
from gateway.api.validation.catalog import Catalog
from gateway.dispatch.workers import Workers
from gateway.images.wanted import NOTHING_FOUND, Found, ImagesWanted
from gateway.settings import GatewaySettings
from gateway.text.interruption import Budget, Interrupted
from tidegate.protocol.commands import Caller
from tidegate.runtime.threads import keep_thread_heaps_small

T = TypeVar("T")

_INLINE_BYTES = 2 << 10
_INLINE_SECONDS = 0.01
_ORDINARY_BYTES = 64 << 10
_THREAD_BYTES = 512 << 10
_THREAD_SECONDS = 0.5
_THREADS = 2
_CHILDREN = 2


class Offload:
    def __init__(
        self, settings: GatewaySettings, workers: Mapping[str, Workers] | None = None
    ) -> None:
        """`workers` are by the fleet's name. Only bodies with images need them."""
        keep_thread_heaps_small()
        self._settings = settings
        self._workers = workers or {}
        self._threads = FairThreads(_THREADS, "parsing")
        # The children bound the memory that large bodies need. A fleet has one at a time, so its
        # backlog leaves the other free. Bodies whose fleet can't be told count as one more fleet.
        children = min(_CHILDREN, len(settings.fleet_names))
        self._idle_children = [ParsingChild() for _ in range(children)]
        self._child_slots = FairSlots(children)
        self._slot_of_fleet: dict[str | None, FairSlots] = defaultdict(lambda: FairSlots(1))

    def start(
        self, job: Job[T], body: bytes, catalog: Catalog, caller: Caller
    ) -> asyncio.Future[T]:
        """Cancelling the future stops the job. A small body's is done already, or this raises."""
        if len(body) <= _INLINE_BYTES:
            done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
            try:
                done.set_result(self._run_within(Budget(_INLINE_SECONDS), job, body, catalog))
                return done
            except (Interrupted, ImagesWanted):
                pass  # it starts again on a thread
        return asyncio.create_task(self._run_with_images(job, body, catalog, caller))

    async def _run_with_images(
        self, job: Job[T], body: bytes, catalog: Catalog, caller: Caller
    ) -> T:
        """It holds no thread and no child while it waits for what the job has asked for."""
        found = NOTHING_FOUND
        informed = job
        while True:
            try:
                return await self._run_off_the_loop(informed, body, catalog, caller)
            except ImagesWanted as error:
                wanted = error.with_traceback(None)  # whose frames hold the parsed body
            found = await look_up(wanted, found, self._workers[wanted.fleet], self._settings)
            informed = partial(_given, found, job)

    async def _run_off_the_loop(
        self, job: Job[T], body: bytes, catalog: Catalog, caller: Caller
    ) -> T:
        fleet = catalog.likely_fleet(body)
        caller = replace(caller, name=f"{caller.name} in {fleet}")
        if len(body) <= _ORDINARY_BYTES:
            # Clients that share a key, or have none, are one caller. So these queue by themselves.
            caller = replace(caller, name=f"ordinary bodies of {caller.name}")
        if len(body) <= _THREAD_BYTES:
            with contextlib.suppress(Interrupted):
                return await self._run_on_thread(job, body, catalog, caller)
        async with self._child_for(fleet, caller) as child:
            return await child.run(job, body, catalog)

    @contextlib.asynccontextmanager
    async def _child_for(self, fleet: str | None, caller: Caller) -> AsyncIterator[ParsingChild]:
        async with self._slot_of_fleet[fleet].taken_by(caller), self._child_slots.taken_by(caller):
            # The second child starts only once two bodies need one at the same time.
            child = max(self._idle_children, key=lambda it: (fleet in it.codecs, len(it.codecs)))
            self._idle_children.remove(child)
            try:
                yield child
            finally:
                self._idle_children.append(child)

    async def _run_on_thread(self, job: Job[T], body: bytes, catalog: Catalog, caller: Caller) -> T:
        budget = Budget(min(_THREAD_SECONDS, self._settings.parse_timeout))
        work = partial(self._run_within, budget, job, body, catalog)
        try:
            return await self._threads.run(caller, work)
        finally:
            budget.withdrawn = True  # which stops the thread, if its caller has left

    def _run_within(self, budget: Budget, job: Job[T], body: bytes, catalog: Catalog) -> T:
        with budget:
            return run_job(job, body, catalog)


def _given(found: Found, job: Job[T], body: bytes, catalog: Catalog) -> T:
    return job(body, replace(catalog, found_images=found))
