"""Faults that load, swap and unload adapters. Once one is loaded, some clients ask for it."""

import asyncio
import random
import shutil

from loadtest.chaos.control_calls import LOAD_ADAPTER, UNLOAD_ADAPTER, ControlCalls
from loadtest.chaos.history import Absence, AdapterVersion, Fault, History, Period, Request
from loadtest.chaos.outages import Injector
from loadtest.chaos.stack import Stack
from loadtest.chaos.traffic import Traffic
from loadtest.chaos.workload import random_prompt
from loadtest.harness.adapters import write_adapter

# More than a step may hold, so that they take turns.
_NAMES = ("ebb", "flood", "slack")
_PAUSES_THAT_MAY_KEEP_KV = ("pause-keep", "update-paused")


class Adapters:
    def __init__(
        self, stack: Stack, history: History, calls: ControlCalls, traffic: Traffic
    ) -> None:
        self._stack = stack
        self._history = history
        self._calls = calls
        self._traffic = traffic
        self._loaded: set[str] = set()

    def faults(self) -> dict[str, Injector]:
        if not self._stack.takes_adapters:
            return {}
        return {
            "adapter-load": self._load_the_missing,
            "adapter-swap": self._swap,
            "adapter-unload": self._unload,
            "adapter-bad": self._swap_for_bad,
        }

    async def _load_the_missing(self, fault: Fault, rng: random.Random) -> None:
        await asyncio.gather(*(self._load(name) for name in _NAMES if name not in self._loaded))

    async def _swap(self, fault: Fault, rng: random.Random) -> None:
        """Send the same prompts before and after, to show that the old adapter's KV is dropped."""
        name = await self._one_in_use(rng)
        request = Request(
            "generate", random_prompt(rng, 48), 1, stream=False, trainer=True, adapter=name
        )
        await self._traffic.send(self._traffic.new_exchange(request))
        await self._load(name)
        repeat = self._traffic.new_exchange(request)
        repeat.must_miss_cache = True
        await self._traffic.send(repeat)

    async def _unload(self, fault: Fault, rng: random.Random) -> None:
        """Clients go on asking for it."""
        name = await self._one_in_use(rng)
        absence = Absence(name, possible=Period(self._history.now()))
        self._history.absences.append(absence)
        await self._calls.call(UNLOAD_ADAPTER, {"lora_name": name})
        absence.certain = Period(self._history.now())
        self._loaded.remove(name)

    async def _swap_for_bad(self, fault: Fault, rng: random.Random) -> None:
        """The adapter that was there must serve on."""
        name = await self._one_in_use(rng)
        folder = self._stack.folder / "bad-adapter"
        write_adapter(folder, self._stack.model, use_dora=True)
        body = {"lora_name": name, "lora_path": str(folder)}
        await self._calls.call(LOAD_ADAPTER, body, expect=400)

    async def _one_in_use(self, rng: random.Random) -> str:
        name = rng.choice(_NAMES)
        if name not in self._loaded:
            await self._load(name)
            await asyncio.sleep(rng.uniform(0.2, 0.6))
        return name

    async def _load(self, name: str) -> None:
        """As a trainer does, from a folder that is then deleted. So late workers need a peer."""
        history = self._history
        number = len(history.adapters) + 1
        label = f"{name}-{number}"
        kept = write_adapter(self._stack.folder / label, self._stack.model, seed=number)
        offered = shutil.copytree(kept, self._stack.folder / f"{name}-offered")
        version = history.adapters[label] = AdapterVersion(kept, name=name)
        absences = [each for each in history.absences if each.name == name][-1:]
        loading = Period(history.now())
        for absence in absences:
            absence.end_certainty(loading.began)

        body = {"lora_name": name, "lora_path": str(offered), "weight_version": label}
        await self._calls.call(LOAD_ADAPTER, body)

        shutil.rmtree(offered)
        version.committed_by = loading.ended = history.now()
        for absence in absences:
            absence.possible.ended = min(absence.possible.ended, loading.ended)
        version.keeps_kv = any(
            fault.kind in _PAUSES_THAT_MAY_KEEP_KV and fault.period.overlaps(loading)
            for fault in history.faults
        )
        self._loaded.add(name)
        if name not in history.adapter_names:
            history.adapter_names.append(name)
