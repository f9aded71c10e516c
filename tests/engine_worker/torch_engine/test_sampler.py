import math
from dataclasses import dataclass

import pytest
import torch

from engine_worker.scheduling.step import Chunk
from engine_worker.torch_engine.sampling import sampler
from engine_worker.torch_engine.sampling.cutoffs import find_cutoffs
from engine_worker.torch_engine.sampling.sampler import NOT_FINITE, Sampler
from tidegate.protocol.masks import decode_mask
from tidegate.protocol.sampling import LOGPROB_FLOOR, Sampling

FIVE = torch.tensor([0.1, 0.4, 0.05, 0.25, 0.2]).log()


@dataclass
class FixedGrammar:
    mask: bytes

    def allowed(self, output):
        self.asked = output
        return self.mask


class DeadGrammar:
    def allowed(self, output):
        raise ValueError("no way on")


def row(prompt=(0,), output=(), choice=0, constraint=None, **fields):
    tokens = [*prompt, *output]
    return Chunk(
        tokens=tokens,
        prompt_len=len(prompt),
        start=len(tokens) - 1,
        end=len(tokens),
        blocks=[],
        sampling=Sampling(max_tokens=99, **fields),
        choice=choice,
        samples=True,
        grammar=constraint,
    )


def sample(logits, chunks, mode="processed_logprobs"):
    rows = logits.expand(len(chunks), -1).contiguous()
    return Sampler(torch.clone, logits.shape[-1], mode).results(rows, chunks)


def tokens(logits, chunks):
    return [result.token for result in sample(logits, chunks)]


def distribution(logits, **fields):
    """What a row is drawn from, read off its processed logprobs."""
    (result,) = sample(logits, [row(logprobs=len(logits), **fields)])
    probabilities = [math.exp(logprob) for _, logprob in sorted(result.score[2])]
    assert probabilities[result.token] > 0
    return probabilities


def proportional(*weights):
    return pytest.approx([weight / sum(weights) for weight in weights], abs=1e-5)


def random_logits(*shape, spread=2.0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) * spread


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, [10, 40, 5, 25, 20]),
        ({"temperature": 0.5}, [100, 1600, 25, 625, 400]),
        ({"top_k": 2}, [0, 40, 0, 25, 0]),
        ({"top_p": 0.66}, [0, 40, 0, 25, 20]),
        ({"top_p": 0.64}, [0, 40, 0, 25, 0]),
        ({"min_p": 0.3}, [0, 40, 0, 25, 20]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.3, "top_p": 0.7}, [0, 40, 0, 25, 0]),
        ({"temperature": 0.5, "min_p": 0.3}, [0, 1600, 0, 625, 0]),
        ({"logit_bias": [(2, math.log(3)), (1, -100)]}, [10, 0, 15, 25, 20]),
        ({"min_tokens": 2, "stop_token_ids": [1, 77], "output": [0]}, [10, 0, 5, 25, 20]),
        ({"min_tokens": 2, "stop_token_ids": [1], "output": [0, 0]}, [10, 40, 5, 25, 20]),
        ({"min_tokens": 1, "stop_token_ids": [0, 1, 2, 3, 4]}, [10, 40, 5, 25, 20]),
        ({"presence_penalty": math.log(2), "output": [1, 1, 4]}, [10, 20, 5, 25, 10]),
        ({"frequency_penalty": math.log(2), "output": [1, 1, 4]}, [10, 10, 5, 25, 10]),
        ({"constraint": FixedGrammar(b"\x05")}, [10, 0, 5, 0, 0]),
        ({"constraint": FixedGrammar(b"\xe5\xff\xff")}, [10, 0, 5, 0, 0]),
        (
            {"constraint": FixedGrammar(b"\x05"), "min_tokens": 1, "stop_token_ids": [0]},
            [0, 0, 1, 0, 0],
        ),
        (
            {"constraint": FixedGrammar(b"\xe1"), "min_tokens": 1, "stop_token_ids": [0]},
            [1, 0, 0, 0, 0],
        ),
        ({"temperature": 2e-5}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e300}, [1, 1, 1, 1, 1]),
        ({"top_p": 1e-300}, [0, 1, 0, 0, 0]),
        ({"min_p": 1.0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2**70}, [10, 40, 5, 25, 20]),
        ({"repetition_penalty": 1e308, "output": [1]}, [0, 0, 5, 25, 20]),
        ({"repetition_penalty": 1e-320, "output": [1]}, [100, 100, 5, 25, 20]),
        ({"frequency_penalty": -1e308, "output": [2, 2], "temperature": 1e-4}, [0, 0, 1, 0, 0]),
    ],
)
def test_each_field_shapes_the_distribution(fields, weights):
    assert distribution(FIVE, **fields) == proportional(*weights)


def test_repetition_penalty_covers_the_prompt_and_follows_the_bias():
    fields = {"repetition_penalty": 2, "presence_penalty": 1, "logit_bias": [(0, 2)]}
    found = distribution(torch.tensor([2.0, -1, 3, 1]), prompt=[0, 1], output=[2], **fields)
    assert found == proportional(*map(math.exp, [2, -2, 0.5, 1]))


@pytest.mark.parametrize("temperature", [0, 1e-300, 9e-6])
def test_a_tiny_temperature_is_greedy(temperature):
    logits = torch.tensor([0, 1e-6, 0])
    chunks = [row(temperature=temperature, seed=seed) for seed in range(20)]
    assert set(tokens(logits, chunks)) == {1}


def test_tokens_past_a_short_grammar_mask_are_forbidden():
    grammar = FixedGrammar(b"\xff")
    assert tokens(torch.arange(20.0), [row([9], [4, 5], constraint=grammar, temperature=0)]) == [7]
    assert grammar.asked == [4, 5]


def test_a_failing_row_fails_alone():
    logits = FIVE.repeat(6, 1)
    logits[1, 2], logits[2, 0] = math.nan, math.inf
    fields = {"top_p": 0.1, "logprobs": 2}
    grammars = [None, None, None, DeadGrammar(), FixedGrammar(b"\xe0"), None]
    results = sample(logits, [row(constraint=grammar, **fields) for grammar in grammars])
    assert [result.error or result.token for result in results] == [
        *(1, NOT_FINITE, NOT_FINITE),
        *("no way on", "the grammar allows no token", 1),
    ]


def test_raw_logprobs_precede_every_adjustment():
    chunk = row(temperature=0.3, top_k=1, logit_bias=[(0, 50)], logprobs=2)
    (result,) = sample(FIVE + 7, [chunk], "raw_logprobs")
    logprob, rank, top = result.score
    assert (result.token, rank, [token for token, _ in top]) == (0, 4, [1, 3])
    assert [logprob, top[0][1], top[1][1]] == pytest.approx(FIVE[[0, 1, 3]].tolist(), abs=1e-5)


def test_each_row_gets_as_many_floored_alternatives_as_it_asked_for():
    results = sample(FIVE, [row(top_k=1, logprobs=count) for count in (None, 0, 2, 50)])
    assert [result.score and len(result.score[2]) for result in results] == [None, 0, 2, 5]
    assert [logprob for _, logprob in results[3].score[2]] == [0, *[LOGPROB_FLOOR] * 4]


def test_prompt_scores_are_raw_and_made_in_slices(monkeypatch):
    monkeypatch.setattr(sampler, "LOGITS_PER_SLICE", 3 * 5)
    logits, prompt, widths = random_logits(8, 5), [0, 1, 2, 3, 4, 3, 2, 1, 0], []

    def head(hidden):
        widths.append(len(hidden))
        return hidden.clone()

    sampling = Sampling(max_tokens=0, temperature=0.1, top_k=1, prompt_logprobs=1)
    chunk = Chunk(prompt, 9, 0, 9, [], sampling, 0, samples=False, scores_prompt=True)
    (result,) = Sampler(head, 5, "processed_logprobs").results(logits, [chunk])
    assert widths == [3, 3, 2]
    expected = logits.log_softmax(1)[range(8), prompt[1:]].tolist()
    assert [logprob for logprob, _, _ in result.prompt_scores] == pytest.approx(expected)


@pytest.mark.parametrize("varying", ["seed", "choice", "position"])
def test_draws_follow_the_distribution(varying):
    logits, draws = torch.full((700,), -math.inf), 4000
    support = torch.arange(3, 700, 24)
    logits[support] = random_logits(len(support), spread=0.8)
    chunks = [row(seed=index if varying == "seed" else 5) for index in range(draws)]
    for index, chunk in enumerate(chunks):
        chunk.choice = index if varying == "choice" else 0
        chunk.end = 1 + index if varying == "position" else 1
    counts = torch.tensor(tokens(logits, chunks)).bincount(minlength=700)[support]
    expected = logits.softmax(0)[support] * draws
    assert counts.sum() == draws
    # The 99.9th percentile of chi-squared with 29 degrees of freedom.
    assert ((counts - expected) ** 2 / expected).sum() < 58.3


def test_a_draw_ignores_its_neighbours():
    logits = random_logits(1000)
    settings = [
        {},
        {"top_p": 0.9},
        {"temperature": 0},
        {"top_k": 300},
        {"min_p": 0.01},
        {"presence_penalty": 1},
    ]
    chunks = [row(seed=seed, **fields) for seed in (-(2**63), 0, 2**64 - 1) for fields in settings]
    assert tokens(logits, chunks) == [tokens(logits, [chunk])[0] for chunk in chunks]


def test_draws_survive_float_noise():
    logits, noise = random_logits(2, 20_000, spread=1.0)
    chunks = [row(seed=seed) for seed in range(200)]
    drawn = tokens(logits, chunks)
    assert len(set(drawn)) > 150
    assert tokens(logits + noise * 1e-4, chunks) == drawn


def cutoff_cases(vocabulary):
    """Peaked and flat rows under each pairing of top-k and top-p, with a full sort's cutoffs."""
    pairs = [
        (k, p) for k in (1, 40, 300, vocabulary - 9, vocabulary) for p in (1e-9, 0.5, 0.95, 1.0)
    ] * 2
    top_k, top_p = (torch.tensor(column) for column in zip(*pairs, strict=True))
    logits = random_logits(len(pairs), vocabulary, spread=1.0)
    logits[: len(pairs) // 2] *= 5
    probabilities, expected = logits.softmax(1), []
    for ordered, (k, p) in zip(probabilities.sort(descending=True).values, pairs, strict=True):
        mass = ordered[:k].double().cumsum(0)
        expected.append(ordered[int((mass < p * mass[-1]).sum()) if p < 1 else k - 1])
    return probabilities, top_k, top_p, torch.stack(expected)


def assert_same_survivors(probabilities, cutoffs, expected):
    assert (probabilities >= cutoffs[:, None]).equal(probabilities >= expected[:, None])


def test_cutoffs_equal_those_of_a_full_sort():
    probabilities, top_k, top_p, expected = cutoff_cases(6000)
    assert_same_survivors(probabilities, find_cutoffs(probabilities, top_k, top_p), expected)


@pytest.mark.parametrize("mode", ["processed_logprobs", "raw_logprobs"])
def test_a_mask_lists_what_its_row_could_draw_and_changes_nothing(mode):
    rows = [
        ({"top_k": 2}, [1, 3]),
        ({"top_p": 0.8}, [1, 3, 4]),
        ({"min_p": 0.2}, [0, 1, 3, 4]),
        ({"constraint": FixedGrammar(bytes([0b10101, 0, 0, 0])), "top_k": 2}, [0, 4]),
    ]
    plain = sample(FIVE, [row(logprobs=5, **fields) for fields, _ in rows], mode)
    chunks = [row(logprobs=5, masks=True, **fields) for fields, _ in rows]
    unasked, *masked = sample(FIVE, [row(top_k=1), *chunks], mode)
    assert unasked.mask is None
    assert [decode_mask(result.mask).tolist() for result in masked] == [mask for _, mask in rows]
    assert [(each.token, each.score) for each in masked] == [
        (each.token, each.score) for each in plain
    ]
