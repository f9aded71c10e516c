"""The ways to batch a prompt, in each of which an engine must give transformers' logprobs."""

import itertools

import pytest
import torch

from tests.engine_worker.torch_engine.driving import chunk, logprobs, prompt, reference
from tidegate.protocol.sampling import Sampling

TOLERANCE = 1e-4


def assert_matches(folder, tokens, *results, start=0):
    torch.testing.assert_close(
        logprobs(*results), reference(folder, tokens)[start:], atol=TOLERANCE, rtol=0
    )


class AgreesWithTransformers:
    """A subclass's module has the fixtures `folder` and `engine`."""

    def test_a_prompt_alone(self, folder, engine):
        tokens = prompt(70)
        assert_matches(folder, tokens, *engine.step([chunk(tokens, [9, 2, 7, 4, 0])]))

    def test_chunks_of_any_size(self, folder, engine):
        tokens, cuts = prompt(60), [0, 1, 2, 19, 32, 33, 58, 59, 60]
        chunks = [chunk(tokens, [5, 3, 8, 1, 6], *span) for span in itertools.pairwise(cuts)]
        assert_matches(folder, tokens, *(engine.step([each])[0] for each in chunks))

    @pytest.mark.parametrize(
        "starts", [[69, 2, 0, 39, 49, 0], [69, 2, 0, 11, 49, 0], [69, 2, 0, 39, 49, 24]]
    )
    def test_decodes_and_prefills_in_one_batch(self, folder, engine, starts):
        prompts = [prompt(length) for length in (70, 3, 1, 40, 50, 25)]
        sequences = [
            (tokens, range(index, 60, 6), starts[index]) for index, tokens in enumerate(prompts)
        ]
        engine.step(
            [chunk(tokens, blocks, 0, start) for tokens, blocks, start in sequences if start]
        )
        results = engine.step([chunk(*sequence) for sequence in sequences])
        for tokens, start, result in zip(prompts, starts, results, strict=True):
            assert_matches(folder, tokens, result, start=start)

    def test_blocks_shared_with_an_earlier_chunk_of_the_same_step(self, folder, engine):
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

    def test_a_chunk_that_needs_no_logits_still_stores_its_kv(self, folder, engine):
        tokens = prompt(30, seed=2)
        (silent,) = engine.step([chunk(tokens, [30, 31], 0, 20, Sampling(max_tokens=1))])
        assert (silent.token, silent.prompt_scores, silent.error) == (None, None, None)
        assert_matches(folder, tokens, *engine.step([chunk(tokens, [30, 31], 20)]), start=20)
