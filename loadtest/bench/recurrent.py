"""A model with recurrent layers, beside transformers' own `generate`, and over a conversation."""

import asyncio
import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import uvloop
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

from loadtest.bench.client import Client, completion, fresh_prompt
from loadtest.bench.figures import Figure, medians_in_turns
from loadtest.harness.checkpoints import EOS, write_config_and_tokenizer
from loadtest.harness.fleet import Fleet

# Qwen3.5's layers and heads, in a model of about 200M parameters.
SHAPE: dict[str, Any] = {
    "vocab_size": 32768,
    "hidden_size": 768,
    "intermediate_size": 2304,
    "num_hidden_layers": 16,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 12,
    "linear_num_value_heads": 12,
    "tie_word_embeddings": True,
}
# Each stream's prompt and output: 16 to 256 tokens, and 8 to 128 in another order.
LENGTHS = [(16 * (stream + 1), 8 * (stream * 7 % 16 + 1)) for stream in range(16)]
QUESTION_TOKENS = 256
ANSWER_TOKENS = 24
_EARLIER_TURNS = 9


def measure(rounds: int) -> list[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "model")
        model = _save_random_model(checkpoint)
        with contextlib.closing(Fleet(folder, checkpoint)) as fleet:
            fleet.start(engine="torch", threads=None, dtype="float32", served_model_name="bench")
            return [_streams_figure(fleet, model, rounds), _turn_figure(fleet, rounds)]


def _save_random_model(folder: Path) -> Any:
    write_config_and_tokenizer(folder)
    config = Qwen3_5TextConfig(**SHAPE, eos_token_id=EOS, pad_token_id=0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.save_pretrained(folder)
    return model


def _streams_figure(fleet: Fleet, model: Any, rounds: int) -> Figure:
    subjects: dict[str, Callable[[list[tuple[int, int]]], object]] = {
        "Tidegate": lambda lengths: uvloop.run(_stream(fleet, lengths)),
        "transformers' padded generate": partial(_generate, model),
    }
    for subject in subjects.values():
        subject([(16, 2)] * len(LENGTHS))  # to warm it up
    tokens = sum(output for _, output in LENGTHS)
    rates = medians_in_turns(
        subjects, rounds, lambda subject: tokens / _seconds(partial(subject, LENGTHS))
    )
    return Figure(f"{len(LENGTHS)} streams of mixed lengths", "output tokens/s", rates)


async def _stream(fleet: Fleet, lengths: list[tuple[int, int]]) -> None:
    clients = [await Client.connect(fleet.gateway.port) for _ in lengths]
    bodies = [completion(output, fresh_prompt(prompt)) for prompt, output in lengths]
    await asyncio.gather(*map(Client.send, clients, bodies))
    for client in clients:
        client.close()


def _generate(model: Any, lengths: list[tuple[int, int]]) -> None:
    """One batch, padded to the longest prompt, which runs until its longest output is done."""
    prompts = [torch.tensor(fresh_prompt(prompt)) for prompt, _ in lengths]
    padded = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
    longest = max(output for _, output in lengths)
    model.generate(
        padded,
        attention_mask=(padded != 0).long(),
        min_new_tokens=longest,
        max_new_tokens=longest,
        do_sample=False,
    )


def _turn_figure(fleet: Fleet, rounds: int) -> Figure:
    history: list[int] = []
    for _ in range(_EARLIER_TURNS):
        history += fresh_prompt(QUESTION_TOKENS)
        history += _answer(fleet, history, ANSWER_TOKENS)

    def milliseconds(before: list[int]) -> float:
        return 1000 * _seconds(partial(_answer, fleet, before + fresh_prompt(QUESTION_TOKENS), 1))

    pairs = [(milliseconds(history), milliseconds([])) for _ in range(3 * rounds)]
    tenth, alone = map(statistics.median, zip(*pairs, strict=True))
    return Figure(
        f"{QUESTION_TOKENS} new tokens",
        "ms to the first token",
        {f"as a tenth turn, after {len(history):,}": tenth, "alone": alone},
    )


def _answer(fleet: Fleet, prompt: list[int], tokens: int) -> list[int]:
    body = completion(tokens, prompt) | {"stream": False, "return_token_ids": True}
    answer: list[int] = fleet.gateway.call("/v1/completions", body)["choices"][0]["token_ids"]
    return answer


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began
