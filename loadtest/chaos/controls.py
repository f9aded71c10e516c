"""Faults that are control calls. As a trainer's would, they come one at a time and are retried."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator
from functools import partial

from loadtest.chaos import http_client
from loadtest.chaos.control_calls import UPDATE_FROM_DISK, ControlCalls
from loadtest.chaos.history import Fault, History, Json, Period, Request
from loadtest.chaos.outages import Injector
from loadtest.chaos.stack import WORKERS, Stack
from loadtest.chaos.traffic import Traffic
from loadtest.chaos.watch import Snapshot, Watcher
from loadtest.chaos.workload import ENDLESS_TOKENS, random_prompt
from loadtest.harness.checkpoints import Tensors, edited_checkpoint

_PAUSE_MODES = ("abort", "wait", "keep")
_SPOILED_TENSOR = "model.layers.1.mlp.up_proj.weight"


def _remove_tensor(tensors: Tensors) -> None:
    del tensors[_SPOILED_TENSOR]


def _insert_nan(tensors: Tensors) -> None:
    tensors[_SPOILED_TENSOR].put(-1, float("nan"))


def _transpose_tensor(tensors: Tensors) -> None:
    tensors[_SPOILED_TENSOR] = tensors[_SPOILED_TENSOR].T.copy()


_DEFECTS = (_remove_tensor, _insert_nan, _transpose_tensor)


class Controls:
    def __init__(
        self,
        stack: Stack,
        history: History,
        watcher: Watcher,
        calls: ControlCalls,
        traffic: Traffic,
    ) -> None:
        self._stack = stack
        self._history = history
        self._watcher = watcher
        self._calls = calls
        self._traffic = traffic

    def faults(self) -> dict[str, Injector]:
        return {
            "abort-ids": self._abort_ids,
            "abort-all": self._abort_all,
            "pause-abort": partial(self._pause, mode="abort"),
            "pause-wait": partial(self._pause, mode="wait"),
            "pause-keep": partial(self._pause, mode="keep"),
            "pause-and-leave": self._pause_and_leave,
            "update": self._update,
            "update-paused": self._update_paused,
            "update-in-steps": partial(self._update_in_steps, commit=True),
            "update-and-leave": self._update_and_leave,
            "update-cancelled": partial(self._update_in_steps, commit=False),
            "update-bad": self._update_bad,
            "update-two-trainers": self._two_trainers,
        }

    # Aborts

    async def _abort_ids(self, fault: Fault, rng: random.Random) -> None:
        victims = []
        for _ in range(4):
            prompt = random_prompt(rng, 8)
            request = Request("completions", prompt, max_tokens=ENDLESS_TOKENS, trainer=True)
            victims.append(self._traffic.new_exchange(request))
        sending = asyncio.gather(*map(self._traffic.send, victims))
        while not all(victim.status or victim.ending for victim in victims):
            await asyncio.sleep(0.01)
        await asyncio.sleep(rng.uniform(0, 0.2))

        await self._calls.call(
            "/abort_requests", {"request_ids": [victim.id for victim in victims]}
        )
        for victim in victims:
            victim.must_abort = True
        await sending

    async def _abort_all(self, fault: Fault, rng: random.Random) -> None:
        self._history.abort_periods.append(fault.period)
        await self._calls.call("/abort_requests")

    # Pauses

    async def _pause(self, fault: Fault, rng: random.Random, mode: str) -> None:
        async with self._paused(fault, mode, clear_cache=rng.choice((True, False))):
            await asyncio.sleep(rng.uniform(0.3, 0.8))

    async def _pause_and_leave(self, fault: Fault, rng: random.Random) -> None:
        def is_recorded(snapshot: Snapshot) -> bool:
            return bool(snapshot.intent.get("pause"))

        def is_complete(snapshot: Snapshot) -> bool:
            return bool(snapshot.members) and all(member["frozen"] for member in snapshot.members)

        await self._calls.call_and_hang_up("/pause?mode=wait", {}, is_recorded)
        await self._watcher.until(is_complete, "a pause to complete without its caller")
        await self._calls.call("/resume")

    @contextlib.asynccontextmanager
    async def _paused(self, fault: Fault, mode: str, clear_cache: bool) -> AsyncIterator[None]:
        """Pause the fleet for the block, and check that no member samples meanwhile."""
        if mode == "abort":
            self._history.abort_periods.append(fault.period)
        await self._calls.call(f"/pause?mode={mode}&clear_cache={str(clear_cache).lower()}")
        unready = self._begin_unready_period(f"a {mode} pause")
        members_before = await self._calls.known_members()
        counts_before = await self._sampled_tokens()

        yield

        counts_after = await self._sampled_tokens()
        members_after = await self._calls.known_members()
        ids_before = {member["id"] for member in members_before}
        urls = {member["url"] for member in members_after if member["id"] in ids_before}
        for (name, pid), count in counts_after.items():
            sampled = count - counts_before.get((name, pid), count)
            # While Redis can't say who is a member, any worker that has had no fault must be one.
            is_member = self._stack.advertised_url(name) in urls
            if sampled and (is_member or not self._was_disturbed(name, fault.period)):
                self._history.breach("invariant 2", f"{name} sampled {sampled} tokens in a pause")
        unready.ended = self._history.now()
        await self._calls.call("/resume")

    def _was_disturbed(self, worker: str, period: Period) -> bool:
        faults = [fault for fault in self._history.faults if fault.target == worker]
        return any(fault.felt(self._stack.lease).overlaps(period) for fault in faults)

    async def _sampled_tokens(self) -> dict[tuple[str, int], int]:
        """How many tokens each worker that answers has sampled, by its name and process id.

        A gateway could hold tokens back while a worker goes on sampling, so the workers are asked.
        """
        servers = {name: self._stack.servers[name] for name in WORKERS}
        calls = [http_client.fetch(each.port, "/stats", seconds=0.5) for each in servers.values()]
        replies = await asyncio.gather(*calls)
        return {
            (name, server.pid): stats["generated_tokens"]
            for (name, server), (status, stats) in zip(servers.items(), replies, strict=True)
            if status == 200
        }

    # Updates

    async def _update(self, fault: Fault, rng: random.Random) -> None:
        """Send the same prompts before and after, to show that the old weights' KV is dropped."""
        label, checkpoint = await self._calls.new_version()
        requests = [
            Request("generate", random_prompt(rng, 48), max_tokens=1, stream=False, trainer=True)
            for _ in range(6)
        ]
        originals = [self._traffic.new_exchange(request) for request in requests]
        await asyncio.gather(*map(self._traffic.send, originals))

        await self._commit(label, UPDATE_FROM_DISK, {"model_path": str(checkpoint)})

        repeats = [self._traffic.new_exchange(request) for request in requests]
        for repeat in repeats:
            repeat.must_miss_cache = True
        await asyncio.gather(*map(self._traffic.send, repeats))

    async def _update_paused(self, fault: Fault, rng: random.Random) -> None:
        label, checkpoint = await self._calls.new_version()
        mode = rng.choice(_PAUSE_MODES)
        clear_cache = rng.choice((True, False))
        if mode == "keep" and not clear_cache:
            self._history.versions[label].keeps_kv = True
        async with self._paused(fault, mode, clear_cache):
            await self._commit(label, UPDATE_FROM_DISK, {"model_path": str(checkpoint)})

    async def _update_in_steps(self, fault: Fault, rng: random.Random, commit: bool) -> None:
        label, checkpoint = await self._calls.new_version(may_serve=commit)
        started = await self._calls.call("/start_weight_update")
        update = {"update_id": started["update_id"]}
        unready = self._begin_unready_period("an open update")
        await self._calls.call(
            "/update_weights", update | {"update_info": {"path": str(checkpoint)}}
        )
        await asyncio.sleep(rng.uniform(0.2, 0.6))
        unready.ended = self._history.now()
        if commit:
            await self._commit(label, "/finish_weight_update", update)
        else:
            await self._calls.call("/cancel_weight_update", update)

    async def _update_and_leave(self, fault: Fault, rng: random.Random) -> None:
        label, checkpoint = await self._calls.new_version()

        def is_committed(snapshot: Snapshot) -> bool:
            return bool(snapshot.intent) and snapshot.intent["weights"]["version"] == label

        def is_recorded(snapshot: Snapshot) -> bool:
            return bool(snapshot.intent.get("update")) or is_committed(snapshot)

        body = {"model_path": str(checkpoint), "weight_version": label}
        await self._calls.call_and_hang_up(UPDATE_FROM_DISK, body, is_recorded)
        await self._watcher.until(is_committed, "an update to complete without its caller")

    async def _update_bad(self, fault: Fault, rng: random.Random) -> None:
        label, checkpoint = await self._calls.new_version(may_serve=False)
        defect = rng.choice(_DEFECTS)
        bad = await asyncio.to_thread(edited_checkpoint, checkpoint, f"{checkpoint}-bad", defect)
        body = {"model_path": str(bad), "weight_version": label}
        await self._calls.call(UPDATE_FROM_DISK, body, expect=400)

    async def _two_trainers(self, fault: Fault, rng: random.Random) -> None:
        """The second starts before the first has sent anything, which must shut the first out."""
        _, first_checkpoint = await self._calls.new_version(may_serve=False)
        label, checkpoint = await self._calls.new_version()
        first = {"update_id": (await self._calls.call("/start_weight_update"))["update_id"]}
        second = {"update_id": (await self._calls.call("/start_weight_update"))["update_id"]}
        first_part = first | {"update_info": {"path": str(first_checkpoint)}}
        await self._calls.call("/update_weights", first_part, expect=409)
        await self._calls.call(
            "/update_weights", second | {"update_info": {"path": str(checkpoint)}}
        )
        await self._commit(label, "/finish_weight_update", second)

    async def _commit(self, label: str, path: str, body: Json) -> None:
        """Make the call that commits `label`."""
        await self._calls.call(path, body | {"weight_version": label})
        await self._calls.check_commit(label)

    # What the faults share

    def _begin_unready_period(self, cause: str) -> Period:
        period = Period(began=self._history.now())
        self._history.unready_periods[f"{cause} that returned at {period.began:.2f} s"] = period
        return period
