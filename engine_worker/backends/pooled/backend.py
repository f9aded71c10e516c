"""The loop of a model that embeds or classifies: one step gives each of its inputs a vector.

A step ends early, between two layers, once all of its callers have left. One that raises is split
until the input that causes it is alone. If the engine can't even compute an input of our own, the
worker exits.
"""

import asyncio
import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from engine_worker.backends.pooled.holds import Holds
from engine_worker.backends.step_thread import StepThread, change_memory
from engine_worker.engines.pooling import Input, PoolingEngine
from engine_worker.membership.backend import Backend, Membership
from engine_worker.scheduling.pooling import PoolingQueue
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import Result, SequenceId
from tidegate.protocol.commands import Submit
from tidegate.protocol.messages import Refusal
from tidegate.protocol.pooling import OUTRUN_BY_UPDATES, encode_vector

log = logging.getLogger("tidegate.worker")

_NOT_FINITE = Result(error="the model gave NaN or infinity for this input")
_OUTRUN = Result(error=OUTRUN_BY_UPDATES)
_RAISED = Result(error="the model failed on this input; the worker's log has the cause")


class _Interrupted(Exception):
    pass


class PooledBackend(Backend):
    def __init__(
        self,
        membership: Membership,
        *,
        engine: PoolingEngine,
        thread: ThreadPoolExecutor,
        queue: PoolingQueue,
        trial: Input,
        step_timeout: float,
    ) -> None:
        """`trial` is an input that a sound engine computes."""
        super().__init__(membership, queue)
        self._queue = queue
        self._engine = engine
        self._trial = trial
        self._holds = Holds(membership, queue)
        self._worked_at = 0.0
        self._thread = StepThread(thread, step_timeout, lambda: self._worked_at)
        # One long input may take a CPU minutes. A pause or a commit doesn't wait for that.
        self._may_give_way = False
        self._gives_way_at = math.inf

    @property
    def stuck(self) -> bool:
        return self._thread.stuck

    async def run(self) -> None:
        await asyncio.gather(self._loop(), self._thread.exit_when_hung())

    def wake(self) -> None:
        super().wake()
        if self._may_give_way and not self._membership.is_steady:
            self._gives_way_at = 0

    def forget(self, id: SequenceId) -> None:
        """The step sees by itself that a sequence has ended."""

    def refusal(self, submit: Submit) -> Refusal | None:
        generates = submit.sampling.max_tokens or any(each.output for each in submit.choices)
        if generates or not submit.pooled or submit.handoff:
            return Refusal("invalid", "the model only embeds or classifies", "model")
        return None

    async def _loop(self) -> None:
        membership = self._membership
        while True:
            if unfinished := self._holds.inputs_to_finish():
                await self._step(self._start_batch(unfinished))
                continue
            pending = membership.take_due_commit()
            if pending:
                await self._thread.run(pending.staged.commit)
                membership.committed(pending)
                continue  # the intent may have moved on meanwhile
            membership.settle()
            self._work.clear()
            target = membership.take_due_memory()
            if target is not None:
                error = await self._thread.run(change_memory, self._engine, target)
                membership.memory_changed(error)
            elif membership.may_sample and self._queue.can_start:
                await self._step(self._start_batch())
            else:
                await self._work.wait()

    def _start_batch(self, among: list[Sequence] | None = None) -> list[Sequence]:
        for sequence in self._queue.next_batch(among):
            try:
                sequence.read_prompt()
            except ValueError as error:
                log.error("an input is malformed", extra={"fields": {"cause": str(error)}})
                self._membership.end([sequence.id], "error")
            else:
                self._queue.start(sequence)
        return list(self._queue.running)

    async def _step(self, batch: list[Sequence]) -> None:
        is_long = sum(each.prompt_len for each in batch) > self._queue.limits.tokens
        self._may_give_way = is_long and self._membership.is_steady
        self._gives_way_at = self._holds.deadline if is_long else math.inf
        weights = self._membership.weights
        results = await self._thread.run(self._compute, batch)
        self._may_give_way = False

        outputs = []
        for sequence in list(self._queue.running):
            match results.get(sequence):
                case str(vector):
                    outputs.append(self._queue.add_vector(sequence, vector))
                case Result() as failure:
                    outputs.append(self._queue.add_result(sequence, failure))
                case None if self._holds.may_start_again(sequence.request):
                    self._queue.preempt(sequence)
                case None:
                    outputs.append(self._queue.add_result(sequence, _OUTRUN))
        self._membership.emit(weights, outputs)

    # On the steps' thread

    def _compute(self, batch: list[Sequence]) -> dict[Sequence, str | Result]:
        """Each one's encoded vector or its failure, unless the step is interrupted."""
        batch = [each for each in batch if each.state == "running"]
        if not batch:
            return {}
        inputs = [Input(each.tokens, each.pooled) for each in batch]
        try:
            vectors = self._engine.compute(inputs, lambda: self._between_layers(batch))
        except _Interrupted:
            return {}
        except Exception:
            log.exception("a step failed", extra={"fields": {"inputs": len(batch)}})
        else:
            return {
                sequence: encode_vector(vector) if np.isfinite(vector).all() else _NOT_FINITE
                for sequence, vector in zip(batch, vectors, strict=True)
            }
        # The failed step's memory is free only now, since the exception held on to it.
        if len(batch) == 1:
            self._check_engine()
            return {batch[0]: _RAISED}
        middle = len(batch) // 2
        return self._compute(batch[:middle]) | self._compute(batch[middle:])

    def _between_layers(self, batch: list[Sequence]) -> None:
        self._worked_at = time.monotonic()
        gives_way = self._worked_at > self._gives_way_at
        if gives_way or not any(each.state == "running" for each in batch):
            raise _Interrupted

    def _check_engine(self) -> None:
        try:
            self._engine.compute([self._trial], lambda: None)
        except Exception as error:
            raise RuntimeError(f"the engine fails even a trivial step: {error!r}") from error
