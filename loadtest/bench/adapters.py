"""What adapters cost the whole stack on the real model, when many share each batch."""

import asyncio
import itertools
import time
from pathlib import Path

import uvloop

from engine_worker.checkpoints.files import CONFIG_FILES, locate
from loadtest.bench.client import Client, completion, fresh_prompt
from loadtest.bench.figures import Figure, medians_in_turns
from loadtest.bench.serving import OUTPUT_TOKENS, PROMPT_TOKENS
from loadtest.bench.stacks import new_fleet
from loadtest.harness.adapters import write_adapter

_STREAMS = 16
_ADAPTERS = 8
_RANK = 16


def measure(rounds: int) -> list[Figure]:
    with new_fleet() as fleet:
        fleet.start(engine="torch", threads=None, served_model_name="bench", enable_lora=True)
        base = locate(str(fleet.model), CONFIG_FILES)
        names = [f"adapter-{number}" for number in range(_ADAPTERS)]
        for seed, name in enumerate(names):
            folder = write_adapter(Path(fleet.folder, name), base, seed, _RANK, lora_alpha=1)
            fleet.gateway.call("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

        def run(models: list[str]) -> float:
            return uvloop.run(_tokens_per_second(fleet.gateway.port, models))

        run(names)  # to warm it up
        subjects = {f"{_ADAPTERS} adapters": names, "the base": ["bench"], "1 adapter": names[:1]}
        rates = medians_in_turns(subjects, rounds, run)
        return [Figure(f"{_STREAMS} at a time", "output tokens/s", rates)]


async def _tokens_per_second(port: int, models: list[str]) -> float:
    """The streams take `models` in turn. The time includes their prompts'."""
    clients = [await Client.connect(port) for _ in range(_STREAMS)]
    began = time.perf_counter()
    streams = [
        client.send(completion(OUTPUT_TOKENS, fresh_prompt(PROMPT_TOKENS)) | {"model": model})
        for client, model in zip(clients, itertools.cycle(models))
    ]
    await asyncio.gather(*streams)
    seconds = time.perf_counter() - began
    for client in clients:
        client.close()
    return _STREAMS * OUTPUT_TOKENS / seconds
