"""What it costs a trainer of the real model to replace its adapter, beside merging and pushing."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import peft
from transformers import AutoModelForCausalLM

from loadtest.bench.figures import Figure, medians_in_turns
from loadtest.bench.stacks import new_fleet
from loadtest.harness.fleet import Fleet
from tidegate import TrainerClient
from tidegate.runtime.threads import start_thread

_RANK = 16
_TURNS_PER_ROUND = 5
_SETTLE_SECONDS = 0.5  # in which a worker frees what the last turn has replaced


def measure(rounds: int) -> list[Figure]:
    turns = rounds * _TURNS_PER_ROUND
    with new_fleet() as fleet:
        fleet.start(engine="torch", threads=None, enable_lora=True, served_model_name="bench")
        base = AutoModelForCausalLM.from_pretrained(fleet.model)
        weights = base.state_dict()
        del weights["lm_head.weight"]  # it is the embedding
        config = peft.LoraConfig(r=_RANK, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(base, config)

        folder = str(fleet.folder / "adapter")
        model.save_pretrained(folder)

        with TrainerClient(fleet.gateway.url) as trainer:
            swap = partial(trainer.push, model, adapter="policy")
            pushes: dict[str, Callable[[], object]] = {
                "the adapter": swap,
                "a whole model": partial(trainer.push, weights),
                "the adapter, merged": partial(trainer.push, model),
            }
            from_folder = {"its folder": partial(trainer.load_adapter, "policy", folder)}
            for push in pushes.values():
                push()  # the first forms a group, or adds the name
            times = medians_in_turns(pushes | from_folder, turns, _milliseconds)

            loads = [partial(trainer.push, model, adapter=f"new-{turn}") for turn in range(turns)]
            swapping = [_absence_of_the_ready_key(fleet, start_thread(swap)) for _ in range(turns)]
            loading = [_absence_of_the_ready_key(fleet, start_thread(load)) for load in loads]

    absences = {"median": statistics.median(swapping), "longest": max(swapping)}
    return [
        Figure("A push of", "ms", times),
        Figure("A swap", "ms without the ready key", absences),
        Figure("A load under a new name", "ms without the ready key", {"longest": max(loading)}),
    ]


def _milliseconds(work: Callable[[], object]) -> float:
    time.sleep(_SETTLE_SECONDS)
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def _absence_of_the_ready_key(fleet: Fleet, call: Future[str]) -> float:
    """In milliseconds, until the call has returned and the key is back."""
    absence = 0.0
    looked_at = time.perf_counter()
    while not (is_present := fleet.ready_key()) or not call.done():
        now = time.perf_counter()
        absence += 0 if is_present else now - looked_at
        looked_at = now
        time.sleep(0.001)
    call.result()
    return absence * 1000
