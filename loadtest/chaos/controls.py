"""Faults that are control calls. They come one at a time and are retried, as one trainer's would be."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path

from loadtest.chaos import wire
from loadtest.chaos.history import Fault, History, Json, Order, Period, Version
from loadtest.chaos.outages import Inject
from loadtest.chaos.stack import Stack
from loadtest.chaos.traffic import ENDLESS, Traffic, random_prompt
from loadtest.chaos.watch import WAIT_SECONDS, Reading, Stalled, Watcher
from loadtest.harness.checkpoints import edited_checkpoint, write_checkpoint

_FROM_DISK = "/update_weights_from_disk"
_MODES = ("abort", "wait", "keep")
_UP = "model.layers.1.mlp.up_proj.weight"
_DEFECTS: tuple[Callable[[Json], object], ...] = (
    lambda tensors: tensors.pop(_UP),
    lambda tensors: tensors[_UP].put(-1, float("nan")),
    lambda tensors: tensors.update({_UP: tensors[_UP].T.copy()}),
)


class Controls:
    def __init__(self, stack: Stack, history: History, watcher: Watcher, traffic: Traffic) -> None:
        self._stack, self._history, self._watcher, self._traffic = stack, history, watcher, traffic

    def faults(self) -> dict[str, Inject]:
        return {
            "abort-ids": self._abort_ids,
            "abort-all": self._abort_all,
            **{f"pause-{mode}": partial(self._pause, mode) for mode in _MODES},
            "pause-and-leave": self._pause_and_leave,
            "update": self._update,
            "update-paused": self._update_paused,
            "update-in-steps": partial(self._update_in_steps, True),
            "update-and-leave": self._update_and_leave,
            "update-cancelled": partial(self._update_in_steps, False),
            "update-bad": self._update_bad,
        }

    # Aborts

    async def _abort_ids(self, fault: Fault, rng: random.Random) -> None:
        orders = [
            Order("completions", random_prompt(rng, 8), ENDLESS, trainer=True) for _ in range(4)
        ]
        victims = [self._traffic.open(order) for order in orders]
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

    async def _pause(self, mode: str, fault: Fault, rng: random.Random) -> None:
        async with self._paused(mode, fault, rng):
            await asyncio.sleep(rng.uniform(0.3, 0.8))

    async def _pause_and_leave(self, fault: Fault, rng: random.Random) -> None:
        await self._leave_once_recorded(
            "/pause?mode=wait", {}, lambda reading: reading.intent.get("pause")
        )
        await self._watcher.until(
            lambda reading: reading.members and all(member["frozen"] for member in reading.members),
            "a pause to complete without its caller",
        )
        await self._call("/resume")

    @contextlib.asynccontextmanager
    async def _paused(self, mode: str, fault: Fault, rng: random.Random) -> AsyncIterator[None]:
        if mode == "abort":
            self._history.abort_periods.append(fault.period)
        await self._call(f"/pause?mode={mode}&clear_cache={rng.choice(('true', 'false'))}")
        hold, counts = self._hold(f"a {mode} pause"), dict[str, int]()
        await self._count_tokens(counts)
        yield
        await self._count_tokens(counts)
        hold.ended = self._history.now()
        await self._call("/resume")

    async def _count_tokens(self, counts: dict[str, int]) -> None:
        """Asks each member, not a gateway, so that output which is merely held back shows too."""
        reading = await self._watcher.read()
        if not reading or reading.recovering:
            return
        ports = [int(member["url"].rpartition(":")[2]) for member in reading.members]
        replies = await asyncio.gather(*(wire.fetch(port, "/stats", seconds=0.5) for port in ports))
        for member, (status, stats) in zip(reading.members, replies, strict=True):
            if status == 200:
                total = stats["generated_tokens"]
                if more := total - counts.setdefault(member["id"], total):
                    self._history.breach(
                        "invariant 2", f"{member['id']} sampled {more} tokens in a pause"
                    )

    # Updates

    async def _update(self, fault: Fault, rng: random.Random) -> None:
        label, path = await self._new_version()
        orders = [
            Order("generate", random_prompt(rng, 48), 1, stream=False, trainer=True)
            for _ in range(6)
        ]
        await asyncio.gather(*(self._traffic.send(self._traffic.open(order)) for order in orders))
        await self._commit(label, _FROM_DISK, {"model_path": str(path)})
        repeats = [self._traffic.open(order) for order in orders]
        for repeat in repeats:
            repeat.must_be_cold = True
        await asyncio.gather(*map(self._traffic.send, repeats))

    async def _update_paused(self, fault: Fault, rng: random.Random) -> None:
        label, path = await self._new_version()
        async with self._paused(rng.choice(_MODES), fault, rng):
            await self._commit(label, _FROM_DISK, {"model_path": str(path)})

    async def _update_in_steps(self, commit: bool, fault: Fault, rng: random.Random) -> None:
        label, path = await self._new_version(may_serve=commit)
        id = {"update_id": (await self._call("/start_weight_update"))["update_id"]}
        hold = self._hold("an open update")
        await self._call("/update_weights", id | {"update_info": {"path": str(path)}})
        await asyncio.sleep(rng.uniform(0.2, 0.6))
        hold.ended = self._history.now()
        if commit:
            await self._commit(label, "/finish_weight_update", id)
        else:
            await self._call("/cancel_weight_update", id)

    async def _update_and_leave(self, fault: Fault, rng: random.Random) -> None:
        label, path = await self._new_version()

        def committed(reading: Reading) -> bool:
            return bool(reading.intent) and reading.intent["weights"]["version"] == label

        await self._leave_once_recorded(
            _FROM_DISK,
            {"model_path": str(path), "weight_version": label},
            lambda reading: reading.intent.get("update") or committed(reading),
        )
        await self._watcher.until(committed, "an update to complete without its caller")

    async def _update_bad(self, fault: Fault, rng: random.Random) -> None:
        label, path = await self._new_version(may_serve=False)
        bad = await asyncio.to_thread(edited_checkpoint, path, f"{path}-bad", rng.choice(_DEFECTS))
        await self._call(_FROM_DISK, {"model_path": str(bad), "weight_version": label}, expect=400)

    async def _new_version(self, may_serve: bool = True) -> tuple[str, Path]:
        """Weights that no other label has, so that a token gives its label away."""
        number = len(self._history.versions)
        label = f"v{number}"
        path = await asyncio.to_thread(write_checkpoint, self._stack.folder / label, seed=number)
        self._history.versions[label] = Version(path, may_serve)
        return label, path

    async def _commit(self, label: str, path: str, body: Json) -> None:
        await self._call(path, body | {"weight_version": label})
        self._history.versions[label].committed_by = self._history.now()
        reading = await self._watcher.read()
        for member in reading.members if reading and not reading.recovering else ():
            if member["state"] != "stale" and member["version"] != label:
                self._history.breach(
                    "invariant 8", f"{member['id']} serves {member['version']}, not {label}"
                )

    # Calling

    def _hold(self, what: str) -> Period:
        now = self._history.now()
        hold = self._history.holds[f"{what} that returned at {now:.2f} s"] = Period(now)
        return hold

    async def _call(self, path: str, body: Json | None = None, expect: int = 200) -> Json:
        deadline, repeated = self._history.now() + WAIT_SECONDS, False
        while True:
            status, reply = await wire.fetch(
                self._stack.control_port, path, body or {}, WAIT_SECONDS
            )
            if status == expect:
                return reply
            # An attempt whose answer was lost may have opened the update that is now in the way.
            in_own_way = status == 409 and repeated and path == _FROM_DISK
            if not (status == 0 or status >= 500 or in_own_way) or self._history.now() > deadline:
                raise Stalled(f"{path} answered {status}, not {expect}: {reply}")
            repeated = True
            await asyncio.sleep(0.1)

    async def _leave_once_recorded(
        self, path: str, body: Json, shows: Callable[[Reading], object]
    ) -> None:
        """A caller that left any sooner could not know whether its call would still take effect."""
        call = asyncio.create_task(self._call(path, body))
        try:
            await self._watcher.until(shows, f"{path} to be recorded")
        finally:
            call.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await call
