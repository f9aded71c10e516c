"""Faults that prepare weights. Unlike an update, none alone excuses a 503 from HAProxy."""

import asyncio
import random

from engine_worker.checkpoints.config import FINAL_NORM
from loadtest.chaos.control_calls import ROLL_OUT, ControlCalls
from loadtest.chaos.history import Fault
from loadtest.chaos.outages import Injector
from loadtest.harness.checkpoints import edited_checkpoint


class Rollouts:
    def __init__(self, calls: ControlCalls) -> None:
        self._calls = calls

    def faults(self) -> dict[str, Injector]:
        return {
            "rollout": self._roll_out,
            "rollout-bad": self._roll_out_bad,
            "rollout-taken": self._roll_out_under_taken_label,
        }

    async def _roll_out(self, fault: Fault, rng: random.Random) -> None:
        """The weights stay prepared for long enough to meet the faults of the other lanes."""
        label, checkpoint = await self._calls.new_version()
        source = {"model_path": str(checkpoint)}
        await self._calls.call("/prepare_weights", source)
        await asyncio.sleep(rng.uniform(0.5, 2))
        await self._calls.call(ROLL_OUT, source | {"weight_version": label})
        await self._calls.check_commit(label)

    async def _roll_out_under_taken_label(self, fault: Fault, rng: random.Random) -> None:
        """If these weights were committed, their tokens would not be those of their label."""
        _, checkpoint = await self._calls.new_version(may_serve=False)
        body = {"model_path": str(checkpoint), "weight_version": await self._calls.fleet_label()}
        await self._calls.call(ROLL_OUT, body, expect=409)

    async def _roll_out_bad(self, fault: Fault, rng: random.Random) -> None:
        label, checkpoint = await self._calls.new_version(may_serve=False)
        bad = await asyncio.to_thread(
            edited_checkpoint, checkpoint, f"{checkpoint}-bad", lambda each: each.pop(FINAL_NORM)
        )
        body = {"model_path": str(bad), "weight_version": label}
        await self._calls.call(ROLL_OUT, body, expect=400)
