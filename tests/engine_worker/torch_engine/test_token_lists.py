"""The sampler's work for a request's lists of tokens: biases, stop tokens and tokens to score."""

import pytest
import torch

from engine_worker.scheduling.step import Chunk
from engine_worker.torch_engine.sampling import adjustments
from engine_worker.torch_engine.sampling.sampler import Sampler
from tidegate.protocol.sampling import LOGPROB_FLOOR, Sampling

VOCABULARY = 2001
LOGITS = torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(0))


class AnyToken:
    def allowed(self, output):
        return b"\xff" * VOCABULARY


def rows(sampling, count=1, grammar=None):
    return [Chunk([0], 1, 0, 1, [], sampling, row, True, grammar=grammar) for row in range(count)]


def step(sampler, chunks):
    return sampler.results(LOGITS.repeat(len(chunks), 1), chunks)


def long_lists():
    biases = [(token, token / 500) for token in range(0, VOCABULARY, 2)]
    stops = list(range(0, VOCABULARY, 3))
    return Sampling(9, logit_bias=biases, min_tokens=5, stop_token_ids=stops, logprobs=VOCABULARY)


def test_long_and_short_lists_in_one_batch_each_shape_their_own_rows():
    short = Sampling(9, logit_bias=[(4, 2)], min_tokens=5, stop_token_ids=[7], logprobs=VOCABULARY)
    long = long_lists()
    chunks = rows(long, 2) + rows(short, 2) + rows(long, grammar=AnyToken())
    results = step(Sampler(torch.clone, VOCABULARY, "processed_logprobs"), chunks)
    for chunk, result in zip(chunks, results, strict=True):
        logits = LOGITS.clone()
        for token, bias in chunk.sampling.logit_bias:
            logits[token] += bias
        logits[chunk.sampling.stop_token_ids] = -torch.inf
        expected = logits.log_softmax(0).clamp(min=LOGPROB_FLOOR).tolist()
        assert [logprob for _, logprob in sorted(result.score[2])] == pytest.approx(expected)


def test_a_requests_tables_are_built_once_and_end_with_it(monkeypatch):
    builds = []
    build = adjustments._build
    monkeypatch.setattr(
        adjustments, "_build", lambda *arguments: builds.append(1) or build(*arguments)
    )
    sampler = Sampler(torch.clone, VOCABULARY, "raw_logprobs")
    chunks = rows(long_lists(), 8)
    for _ in range(3):
        step(sampler, chunks)
    assert len(builds) == 1
    del chunks
    assert not sampler._tables._by_identity


@pytest.mark.parametrize(("mode", "scale"), [("raw_logprobs", 1), ("processed_logprobs", 2)])
def test_named_tokens_take_the_place_of_the_likeliest(mode, scale):
    lists = [[9, 2000, 0], [], [5]]
    samplings = [Sampling(9, temperature=0.5, logprobs=2, logprob_token_ids=ids) for ids in lists]
    chunks = rows(Sampling(9)) + [rows(sampling)[0] for sampling in samplings]
    _, *results = step(Sampler(torch.clone, VOCABULARY, mode), chunks)
    expected = (LOGITS * scale).log_softmax(0)
    for named, result in zip(lists, results, strict=True):
        logprob, _, listed = result.score
        tokens = named or expected.topk(2).indices.tolist()
        assert logprob == pytest.approx(expected[result.token].item())
        assert listed == [(token, pytest.approx(expected[token].item())) for token in tokens]
