import itertools
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from loadtest.harness.checkpoints import REAL_MODEL, write_checkpoint
from tests.engine_worker.engines.torch.driving import (
    VARIANTS,
    boot,
    boot_on_path,
    chunk,
    logprobs,
    prompt,
    reference,
    reference_model,
)
from tidegate.protocol.sampling import Sampling

TOLERANCE = 1e-4


@pytest.fixture(scope="module", params=VARIANTS)
def folder(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp(request.param), **VARIANTS[request.param])


@pytest.fixture(scope="module", params=["fast", "plain"])
def engine(request, folder):
    return boot_on_path(folder, request.param)


def assert_matches(folder, tokens, *results, start=0):
    torch.testing.assert_close(
        logprobs(*results), reference(folder, tokens)[start:], atol=TOLERANCE, rtol=0
    )


def test_a_prompt_alone(folder, engine):
    tokens = prompt(70)
    assert_matches(folder, tokens, *engine.step([chunk(tokens, [9, 2, 7, 4, 0])]))


def test_chunks_of_any_size(folder, engine):
    tokens, cuts = prompt(60), [0, 1, 2, 19, 32, 33, 58, 59, 60]
    parts = [chunk(tokens, [5, 3, 8, 1, 6], *span) for span in itertools.pairwise(cuts)]
    assert_matches(folder, tokens, *(engine.step([part])[0] for part in parts))


@pytest.mark.parametrize(
    "starts", [[69, 2, 0, 39, 49, 0], [69, 2, 0, 11, 49, 0], [69, 2, 0, 39, 49, 24]]
)
def test_decodes_and_prefills_in_one_batch(folder, engine, starts):
    prompts = [prompt(length) for length in (70, 3, 1, 40, 50, 25)]
    sequences = [
        (tokens, range(index, 60, 6), starts[index]) for index, tokens in enumerate(prompts)
    ]
    engine.step([chunk(tokens, blocks, 0, start) for tokens, blocks, start in sequences if start])
    results = engine.step([chunk(*sequence) for sequence in sequences])
    for tokens, start, result in zip(prompts, starts, results, strict=True):
        assert_matches(folder, tokens, result, start=start)


def test_blocks_shared_with_an_earlier_chunk_of_the_same_step(folder, engine):
    first = prompt(40, seed=1)
    second, third = first[:32] + prompt(9), first[:32] + prompt(1)
    results = engine.step(
        [
            chunk(first, [20, 21, 22]),
            chunk(second, [20, 21, 23], 32),
            chunk(third, [20, 21, 24], 32),
        ]
    )
    assert_matches(folder, second, results[1], start=32)
    assert_matches(folder, third, results[2], start=32)


def test_a_chunk_that_needs_no_logits_still_stores_its_kv(folder, engine):
    tokens = prompt(30, seed=2)
    (silent,) = engine.step([chunk(tokens, [30, 31], 0, 20, Sampling(max_tokens=1))])
    assert (silent.token, silent.prompt_scores, silent.error) == (None, None, None)
    assert_matches(folder, tokens, *engine.step([chunk(tokens, [30, 31], 20)]), start=20)


def test_greedy_tokens_of_the_real_model():
    files = [
        hf_hub_download(REAL_MODEL, name)
        for name in ("config.json", "model.safetensors", "tokenizer.json")
    ]
    real = Path(files[0]).parent
    text = "<|im_start|>user\nWhy does the sea have tides?<|im_end|>\n<|im_start|>assistant\n"
    tokens = Tokenizer.from_file(files[2]).encode(text).ids
    engine, sampling = boot(real), Sampling(max_tokens=24, temperature=0, logprobs=0)
    asked, start, scores = len(tokens), 0, []
    for _ in range(sampling.max_tokens):
        (result,) = engine.step([chunk(tokens, range(8), start, sampling=sampling)])
        start, tokens = len(tokens), [*tokens, result.token]
        scores.append(result.score[0])

    expected = reference(real, tokens[:-1])[asked - 1 :].max(1)
    reference_model.cache_clear()
    assert tokens[asked:] == expected.indices.tolist()
    torch.testing.assert_close(torch.tensor(scores), expected.values, atol=TOLERANCE, rtol=0)
