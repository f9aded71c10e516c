"""The real model on transformers' code, beside our own code and transformers' own batching."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from loadtest.bench.client import fresh_prompt
from loadtest.bench.figures import Figure, medians_in_turns
from loadtest.bench.serving import OUTPUT_TOKENS, PROMPT_TOKENS, tokens_per_second
from loadtest.bench.stacks import new_fleet
from loadtest.harness.checkpoints import REAL_MODEL

_STREAMS = 16


def measure(rounds: int) -> list[Figure]:
    with contextlib.ExitStack() as stack:
        subjects: dict[str, Callable[[], float]] = {}
        for implementation in ("transformers", "native"):
            fleet = stack.enter_context(new_fleet())
            fleet.start(engine="torch", threads=None, model_impl=implementation)
            run = partial(tokens_per_second, fleet.gateway.url, _STREAMS)
            subjects[f"--model-impl {implementation}"] = run
        model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
        subjects["transformers' continuous batching"] = partial(_generate_batch, model)

        for subject in subjects.values():
            subject()  # to warm it up
        rates = medians_in_turns(subjects, rounds, lambda subject: subject())
    return [Figure(f"{_STREAMS} at a time", "output tokens/s", rates)]


def _generate_batch(model: Any) -> float:
    prompts = [fresh_prompt(PROMPT_TOKENS) for _ in range(_STREAMS)]
    generation = GenerationConfig(max_new_tokens=OUTPUT_TOKENS, do_sample=False, eos_token_id=-1)
    batching = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=512)
    began = time.perf_counter()
    outputs = model.generate_batch(prompts, generation, batching, progress_bar=False, warmup=False)
    seconds = time.perf_counter() - began
    return sum(len(output.generated_tokens) for output in outputs.values()) / seconds
