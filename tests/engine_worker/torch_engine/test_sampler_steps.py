"""What the sampler keeps from step to step, and that a row's results are its own."""

import random
from dataclasses import replace

import pytest
import torch

from engine_worker.scheduling.step import Chunk
from engine_worker.torch_engine.sampling import penalties
from engine_worker.torch_engine.sampling.reductions import CPU_REDUCTIONS, PLAIN_REDUCTIONS
from engine_worker.torch_engine.sampling.sampler import Sampler
from tests.engine_worker.torch_engine.test_sampler import random_logits, row, tokens
from tidegate.protocol.sampling import Sampling

VOCABULARY = 12
LOGITS = random_logits(VOCABULARY)
PENALTIES = [
    {},
    {"repetition_penalty": 1.7},
    {"frequency_penalty": 0.3},
    {"presence_penalty": -0.5, "frequency_penalty": 0.1, "repetition_penalty": 0.9},
]
WITH_EITHER_REDUCTIONS = pytest.mark.parametrize(
    "reductions", [CPU_REDUCTIONS, PLAIN_REDUCTIONS], ids=["the CPU's", "a GPU's"]
)


def newcomer(rng):
    """Perhaps one that continues, with some output."""
    sampling = Sampling(99, seed=rng.randrange(99), logprobs=VOCABULARY, **rng.choice(PENALTIES))
    known = rng.choices(range(VOCABULARY), k=rng.randint(1, 6))
    return Chunk(known, rng.randint(1, len(known)), 0, len(known), [], sampling, 0, samples=True)


def launch(sampler, chunks, device="cpu"):
    return sampler.launch(LOGITS.repeat(len(chunks), 1).to(device), chunks)


def assert_penalised_by_the_book(chunk, result):
    sampling = chunk.sampling
    output = chunk.tokens[chunk.prompt_len : chunk.end]
    logits = LOGITS.clone()
    for token in set(chunk.tokens[: chunk.end]):
        factor = sampling.repetition_penalty
        logits[token] *= 1 / factor if logits[token] > 0 else factor
    for token in set(output):
        logits[token] -= (
            output.count(token) * sampling.frequency_penalty + sampling.presence_penalty
        )
    found = [logprob for _, logprob in sorted(result.score[2])]
    assert found == pytest.approx(logits.log_softmax(0).tolist(), abs=1e-4)


def run_a_changing_batch(reductions, device="cpu"):
    """Sequences come, go, change places and miss steps. Each step is launched ahead of the last's
    results."""
    rng = random.Random(0)
    sampler = Sampler(torch.clone, VOCABULARY, "processed_logprobs", reductions)
    in_flight, launched, resting = [], None, []
    for _ in range(150):
        chunks = [
            replace(chunk, start=chunk.end, end=chunk.end + 1, follows=index)
            for index, chunk in enumerate(in_flight)
            if rng.random() < 0.85
        ]
        chunks += resting
        staying = {id(chunk.tokens) for chunk in chunks}
        resting = [
            replace(chunk, start=chunk.end, end=chunk.end + 1, follows=None)
            for chunk in in_flight
            if id(chunk.tokens) not in staying and rng.random() < 0.5
        ]
        if not chunks or rng.random() < 0.4:
            chunks.append(newcomer(rng))
        if rng.random() < 0.3:
            rng.shuffle(chunks)

        ahead = launch(sampler, chunks, device)
        for chunk, result in zip(in_flight, launched.collect() if launched else [], strict=True):
            assert_penalised_by_the_book(chunk, result)
            chunk.tokens.append(result.token)
        in_flight, launched = chunks, ahead


@WITH_EITHER_REDUCTIONS
def test_penalties_follow_a_changing_batch_through_overlapped_steps(reductions):
    run_a_changing_batch(reductions)


@WITH_EITHER_REDUCTIONS
def test_a_step_that_is_taken_back_leaves_no_count(reductions):
    sampler = Sampler(torch.clone, VOCABULARY, "processed_logprobs", reductions)
    first = row([3], [5], frequency_penalty=1, logprobs=VOCABULARY)
    (taken_back,) = launch(sampler, [first]).collect()
    launch(sampler, [replace(first, start=2, end=3, follows=0)])

    first.tokens.append((taken_back.token + 1) % VOCABULARY)
    for chunk in (replace(first, start=2, end=3), first):
        assert_penalised_by_the_book(chunk, *launch(sampler, [chunk]).collect())


def test_a_step_that_raises_leaves_no_count(monkeypatch):
    sampler = Sampler(torch.clone, VOCABULARY, "processed_logprobs")
    chunk = row([3], [5], frequency_penalty=1, logprobs=VOCABULARY)
    launch(sampler, [chunk])
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(penalties, "_penalise", None)
        launch(sampler, [replace(chunk, start=2, end=3, follows=0)])
    assert_penalised_by_the_book(chunk, *launch(sampler, [chunk]).collect())


def test_a_step_sends_no_token_that_was_counted_before(monkeypatch):
    sampler = Sampler(torch.clone, VOCABULARY, "raw_logprobs")
    chunk = row(range(VOCABULARY), [5] * 1000, repetition_penalty=1.1)
    launch(sampler, [chunk])
    sent = []
    upload = penalties.upload
    monkeypatch.setattr(
        penalties, "upload", lambda array, device: sent.append(array.size) or upload(array, device)
    )
    chunk.tokens.append(7)
    launch(sampler, [replace(chunk, start=chunk.end, end=chunk.end + 1)])
    assert 0 < sum(sent) < VOCABULARY


def seeded_rows():
    fields = [{}, {"top_p": 0.9}, {"temperature": 0.6, "repetition_penalty": 3}]
    return [
        row(range(0, 3000, 2), [1] * length, choice=length % 3, seed=seed, **fields[length % 3])
        for seed in (-(2**63), -1, 0, 7, 2**63 + 5)
        for length in range(4)
    ]


def test_a_seed_draws_what_it_drew_in_2a532b9():
    logits = torch.arange(3000.0).remainder(17) / 8
    assert tokens(logits, seeded_rows()) == [
        *(797, 368, 1815, 1240, 1152, 1832, 777, 1306, 1393, 2004),
        *(1697, 2555, 940, 488, 1572, 2158, 496, 2667, 2808, 2468),
    ]


@pytest.fixture
def use_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
@pytest.mark.parametrize("vocabulary", [200, 49_152, 50_257])
def test_a_row_has_the_same_bits_alone_or_in_any_batch_on_any_threads(
    use_threads, vocabulary, mode
):
    settings = [
        {"temperature": 0, "logprobs": 5},
        {"temperature": 0.7, "logprobs": 0},
        {"top_p": 0.9, "logprobs": 20, "masks": True},
        {"top_k": 300, "top_p": 0.99, "logprobs": 3},
        {"min_p": 0.01, "logit_bias": [(3, 4.0)], "logprobs": 1, "logprob_token_ids": [3, 9]},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "logprobs": 2},
        {"temperature": 1.3},
    ]
    chunks = [row([1, 2], [3, 3], seed=seed, **fields) for seed, fields in enumerate(settings)]
    for count in (1, 4):
        scoring = row([4, 9, 1, 7], prompt_logprobs=count)
        chunks.append(replace(scoring, start=0, samples=False, scores_prompt=True))
    # Rounded as a 16-bit head rounds them, so that many tie.
    logits = random_logits(len(chunks), 3, vocabulary).bfloat16().float()

    def results(indices):
        sampled = [logits[index, :1] for index in indices if chunks[index].samples]
        scored = [logits[index] for index in indices if chunks[index].scores_prompt]
        sampler = Sampler(torch.clone, vocabulary, mode)
        return sampler.results(torch.cat(sampled + scored), [chunks[index] for index in indices])

    use_threads(1)
    everyone = range(len(chunks))
    alone = [results([index])[0] for index in everyone]
    assert not any(result.error for result in alone)
    for threads in (1, 2, 5):
        use_threads(threads)
        for batch in (*([index] for index in everyone), everyone, [8, 5, 1], [6, 0, 7, 3, 2]):
            assert results(batch) == [alone[index] for index in batch]
