"""Faults that are control calls. As a trainer's would, they come one at a time and are retried."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path

from loadtest.chaos import http_client
from loadtest.chaos.history import Fault, History, Json, Period, Request, WeightVersion
from loadtest.chaos.outages import Injector
from loadtest.chaos.stack import Stack
from loadtest.chaos.traffic import Traffic
from loadtest.chaos.watch import WAIT_SECONDS, Snapshot, Stalled, Watcher
from loadtest.chaos.workload import ENDLESS_TOKENS, random_prompt
from loadtest.harness.checkpoints import Tensors, edited_checkpoint, write_checkpoint

_UPDATE_FROM_DISK = "/update_weights_from_disk"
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
    def __init__(self, stack: Stack, history: History, watcher: Watcher, traffic: Traffic) -> None:
        self._stack = stack
        self._history = history
        self._watcher = watcher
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

        await self._call("/abort_requests", {"request_ids": [victim.id for victim in victims]})
        for victim in victims:
            victim.must_abort = True
        await sending

    async def _abort_all(self, fault: Fault, rng: random.Random) -> None:
        self._history.abort_periods.append(fault.period)
        await self._call("/abort_requests")

    # Pauses

    async def _pause(self, fault: Fault, rng: random.Random, mode: str) -> None:
        async with self._paused(fault, rng, mode):
            await asyncio.sleep(rng.uniform(0.3, 0.8))

    async def _pause_and_leave(self, fault: Fault, rng: random.Random) -> None:
        def is_recorded(snapshot: Snapshot) -> bool:
            return bool(snapshot.intent.get("pause"))

        def is_complete(snapshot: Snapshot) -> bool:
            return bool(snapshot.members) and all(member["frozen"] for member in snapshot.members)

        await self._call_and_hang_up("/pause?mode=wait", {}, is_recorded)
        await self._watcher.until(is_complete, "a pause to complete without its caller")
        await self._call("/resume")

    @contextlib.asynccontextmanager
    async def _paused(self, fault: Fault, rng: random.Random, mode: str) -> AsyncIterator[None]:
        """Pause the fleet for the block, and check that no member samples meanwhile."""
        if mode == "abort":
            self._history.abort_periods.append(fault.period)
        clear_cache = rng.choice(("true", "false"))
        await self._call(f"/pause?mode={mode}&clear_cache={clear_cache}")
        unready = self._begin_unready_period(f"a {mode} pause")
        counts_before = await self._sampled_tokens()

        yield

        counts_after = await self._sampled_tokens()
        for member, count in counts_after.items():
            sampled = count - counts_before.get(member, count)
            if sampled:
                self._history.breach("invariant 2", f"{member} sampled {sampled} tokens in a pause")
        unready.ended = self._history.now()
        await self._call("/resume")

    async def _sampled_tokens(self) -> dict[str, int]:
        """How many tokens each member has sampled, by its id, for the members that answer.

        A gateway could hold tokens back while a worker goes on sampling, so the workers are asked.
        """
        members = await self._known_members()
        calls = []
        for member in members:
            _, _, port = member["url"].rpartition(":")
            calls.append(http_client.fetch(int(port), "/stats", seconds=0.5))
        replies = await asyncio.gather(*calls)

        counts = {}
        for member, (status, stats) in zip(members, replies, strict=True):
            if status == 200:
                counts[member["id"]] = stats["generated_tokens"]
        return counts

    # Updates

    async def _update(self, fault: Fault, rng: random.Random) -> None:
        """Send the same prompts before and after, to show that the old weights' KV is dropped."""
        label, checkpoint = await self._new_version()
        requests = [
            Request("generate", random_prompt(rng, 48), max_tokens=1, stream=False, trainer=True)
            for _ in range(6)
        ]
        originals = [self._traffic.new_exchange(request) for request in requests]
        await asyncio.gather(*map(self._traffic.send, originals))

        await self._commit(label, _UPDATE_FROM_DISK, {"model_path": str(checkpoint)})

        repeats = [self._traffic.new_exchange(request) for request in requests]
        for repeat in repeats:
            repeat.must_miss_cache = True
        await asyncio.gather(*map(self._traffic.send, repeats))

    async def _update_paused(self, fault: Fault, rng: random.Random) -> None:
        label, checkpoint = await self._new_version()
        async with self._paused(fault, rng, mode=rng.choice(_PAUSE_MODES)):
            await self._commit(label, _UPDATE_FROM_DISK, {"model_path": str(checkpoint)})

    async def _update_in_steps(self, fault: Fault, rng: random.Random, commit: bool) -> None:
        label, checkpoint = await self._new_version(may_serve=commit)
        started = await self._call("/start_weight_update")
        update = {"update_id": started["update_id"]}
        unready = self._begin_unready_period("an open update")
        await self._call("/update_weights", update | {"update_info": {"path": str(checkpoint)}})
        await asyncio.sleep(rng.uniform(0.2, 0.6))
        unready.ended = self._history.now()
        if commit:
            await self._commit(label, "/finish_weight_update", update)
        else:
            await self._call("/cancel_weight_update", update)

    async def _update_and_leave(self, fault: Fault, rng: random.Random) -> None:
        label, checkpoint = await self._new_version()

        def is_committed(snapshot: Snapshot) -> bool:
            return bool(snapshot.intent) and snapshot.intent["weights"]["version"] == label

        def is_recorded(snapshot: Snapshot) -> bool:
            return bool(snapshot.intent.get("update")) or is_committed(snapshot)

        body = {"model_path": str(checkpoint), "weight_version": label}
        await self._call_and_hang_up(_UPDATE_FROM_DISK, body, is_recorded)
        await self._watcher.until(is_committed, "an update to complete without its caller")

    async def _update_bad(self, fault: Fault, rng: random.Random) -> None:
        label, checkpoint = await self._new_version(may_serve=False)
        defect = rng.choice(_DEFECTS)
        bad = await asyncio.to_thread(edited_checkpoint, checkpoint, f"{checkpoint}-bad", defect)
        body = {"model_path": str(bad), "weight_version": label}
        await self._call(_UPDATE_FROM_DISK, body, expect=400)

    async def _two_trainers(self, fault: Fault, rng: random.Random) -> None:
        """The second starts before the first has sent anything, which must shut the first out."""
        _, first_checkpoint = await self._new_version(may_serve=False)
        label, checkpoint = await self._new_version()
        first = {"update_id": (await self._call("/start_weight_update"))["update_id"]}
        second = {"update_id": (await self._call("/start_weight_update"))["update_id"]}
        first_part = first | {"update_info": {"path": str(first_checkpoint)}}
        await self._call("/update_weights", first_part, expect=409)
        await self._call("/update_weights", second | {"update_info": {"path": str(checkpoint)}})
        await self._commit(label, "/finish_weight_update", second)

    async def _new_version(self, may_serve: bool = True) -> tuple[str, Path]:
        """A label and its checkpoint. No two share weights, so a token shows which one made it."""
        number = len(self._history.versions)
        label = f"v{number}"
        folder = self._stack.folder / label
        checkpoint = await asyncio.to_thread(write_checkpoint, folder, seed=number)
        self._history.versions[label] = WeightVersion(checkpoint, may_serve)
        return label, checkpoint

    async def _commit(self, label: str, path: str, body: Json) -> None:
        """Make the call that commits `label`, and check that the members then serve it."""
        await self._call(path, body | {"weight_version": label})
        self._history.versions[label].committed_by = self._history.now()
        for member in await self._known_members():
            if member["state"] != "stale" and member["version"] != label:
                detail = f"{member['id']} serves {member['version']}, not {label}"
                self._history.breach("invariant 8", detail)

    # What the faults share

    async def _known_members(self) -> list[Json]:
        """The members' reports, or none while Redis is down or can't be trusted."""
        snapshot = await self._watcher.read()
        if snapshot is None or snapshot.recovering:
            return []
        return snapshot.members

    def _begin_unready_period(self, cause: str) -> Period:
        period = Period(began=self._history.now())
        self._history.unready_periods[f"{cause} that returned at {period.began:.2f} s"] = period
        return period

    async def _call(self, path: str, body: Json | None = None, expect: int = 200) -> Json:
        """POST through HAProxy, and try again after a 5xx or a lost reply."""
        port = self._stack.control_port
        deadline = self._history.now() + WAIT_SECONDS
        is_retry = False
        while True:
            status, reply = await http_client.fetch(port, path, body or {}, seconds=WAIT_SECONDS)
            if status == expect:
                return reply
            # An attempt whose reply was lost may have opened the update that is now in the way.
            blocked_by_own_update = status == 409 and is_retry and path == _UPDATE_FROM_DISK
            may_retry = status == http_client.NO_REPLY or status >= 500 or blocked_by_own_update
            if not may_retry or self._history.now() > deadline:
                raise Stalled(f"{path} answered {status}, not {expect}: {reply}")
            is_retry = True
            await asyncio.sleep(0.1)

    async def _call_and_hang_up(
        self, path: str, body: Json, is_recorded: Callable[[Snapshot], bool]
    ) -> None:
        """Hang up once Redis shows the call. Any sooner, and it need not take effect at all."""
        call = asyncio.create_task(self._call(path, body))
        try:
            await self._watcher.until(is_recorded, f"{path} to be recorded")
        finally:
            call.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await call
