"""Faults that are broadcast updates, by a trainer that uses `TrainerClient.push`."""

import asyncio
import contextlib
import random

from loadtest.chaos.control_calls import ControlCalls
from loadtest.chaos.history import Fault, History, Json, Period
from loadtest.chaos.outages import Injector
from loadtest.chaos.stack import Stack
from loadtest.chaos.trainer import Trainer
from loadtest.chaos.watch import WAIT_SECONDS, Snapshot, Stalled, Watcher

# The faults that can make a push fail: they take away a worker, a gateway or Redis.
_OUTAGES = {
    "kill-worker",
    "term-worker",
    "freeze-worker",
    "kill-gateway",
    "kill-gateway-child",
    "term-gateway",
    "freeze-gateway",
    "restart-redis",
    "restore-redis",
    "failover-redis",
    "slow-redis",
    "full-redis",
    "cut-workers-off",
}
# A tiny model is pushed in an instant. Late replies keep its trainer in the middle until the kill.
_REPLY_DELAY_SECONDS = 0.3
_RETRY_SECONDS = 0.5


class Pushes:
    def __init__(
        self,
        stack: Stack,
        history: History,
        watcher: Watcher,
        calls: ControlCalls,
        trainer: Trainer,
    ) -> None:
        self._stack = stack
        self._history = history
        self._watcher = watcher
        self._calls = calls
        self._trainer = trainer

    def faults(self) -> dict[str, Injector]:
        return {"update-push": self._push, "update-push-killed": self._kill_in_push}

    async def _push(self, fault: Fault, rng: random.Random) -> None:
        """After a failure the trainer cancels what it may have left open, and pushes anew."""
        history = self._history
        await self._start_trainer(fault)
        while True:
            label, checkpoint = await self._calls.new_version()
            began = history.now()
            answer = await self._trainer.push(checkpoint, label)
            if answer.get("label") == label:
                await self._calls.check_commit(label)
                return
            self._judge_failure(label, answer, Period(began, history.now()))
            if history.now() > fault.period.began + WAIT_SECONDS:
                raise Stalled(f"no push has succeeded in {WAIT_SECONDS} s; the last: {answer}")
            await asyncio.sleep(_RETRY_SECONDS)
            await self._calls.call("/cancel_weight_update")

    async def _kill_in_push(self, fault: Fault, rng: random.Random) -> None:
        """The trainer dies as its tensors go out, and its successor cancels the update."""
        await self._start_trainer(fault)
        label, checkpoint = await self._calls.new_version()
        self._stack.trainer_proxy.reply_delay = _REPLY_DELAY_SECONDS
        push = asyncio.create_task(self._trainer.push(checkpoint, label))

        def is_sending(snapshot: Snapshot) -> bool:
            update = snapshot.intent.get("update")
            return bool(update and update["parts"]) and not snapshot.is_behind

        try:
            # Another fault may end the push first.
            await self._watcher.until(lambda seen: is_sending(seen) or push.done(), "a broadcast")
        finally:
            push.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await push
        if not push.cancelled() and "error" in push.result():
            attempt = Period(fault.period.began, self._history.now())
            self._judge_failure(label, push.result(), attempt)
        await self._trainer.kill()
        self._stack.trainer_proxy.reply_delay = 0

        await self._calls.call("/cancel_weight_update")
        # If the kill came late, the update is committed. Either way it must be all or nothing.
        if await self._calls.fleet_label() == label:
            await self._calls.check_commit(label)
        else:
            self._history.versions[label].may_serve = False

    async def _start_trainer(self, fault: Fault) -> None:
        """The time that torch takes to load is no part of the fault, and must excuse no 503."""
        await self._trainer.start()
        fault.period.began = self._history.now()

    def _judge_failure(self, label: str, answer: Json, attempt: Period) -> None:
        history = self._history
        history.failed_pushes.append(f"{attempt}: {label}, {answer}")
        lease = self._stack.lease
        outages = [fault.felt(lease) for fault in history.faults if fault.kind in _OUTAGES]
        outages += [Period(stall.began, stall.ended + lease) for stall in history.own_stalls]
        is_explained = any(outage.overlaps(attempt) for outage in outages)
        # The weights are sound, and no outage makes them look otherwise.
        if not is_explained or answer.get("code") == "rejected":
            history.breach("recovery", f"no outage explains why the push of {label} gave {answer}")
        # The client promises that after a 4xx the old weights serve on.
        if 400 <= (answer.get("status") or 0) < 500:
            history.versions[label].may_serve = False
