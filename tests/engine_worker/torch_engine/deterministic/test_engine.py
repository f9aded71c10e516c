"""The real scheduler and the engine, on tiny models with no flag. Comparisons are to the bit."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

from engine_worker.engines.interface import StartupError
from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import blocks_for
from engine_worker.torch_engine.kernels.cpu.step import CompiledStepExecutor
from engine_worker.torch_engine.sampling.cutoffs import _row_sums
from engine_worker.torch_engine.sampling.reductions import PLAIN_REDUCTIONS
from engine_worker.torch_engine.sampling.scores import Scores
from loadtest.harness.checkpoints import write_checkpoint
from tests.engine_worker.torch_engine.driving import VARIANTS, boot, boot_on_path, chunk, prompt
from tidegate.protocol.sampling import Sampling

SETTINGS = [
    {"temperature": 0, "logprobs": 3},
    {"logprobs": 0},
    {"temperature": 0.7, "top_p": 0.9, "logprobs": 20},
    {"top_k": 30, "min_p": 0.01, "logprobs": 1},
    {"frequency_penalty": 0.4, "repetition_penalty": 1.2, "logprobs": 5},
    {"logit_bias": [(7, 2.0)], "logprobs": 2, "prompt_logprobs": 2},
]
SHARED = prompt(140)
PROMPTS = [prompt(1), prompt(15), prompt(33), SHARED, SHARED + prompt(150), prompt(60)]
REQUESTS = [
    (tokens, Sampling(max_tokens=20, seed=seed, **settings))
    for seed, (tokens, settings) in enumerate(zip(PROMPTS, SETTINGS, strict=True))
]


def run(engine, requests, blocks=128, step_tokens=512, arrivals=None, overlap=False):
    """Each request's tokens and scores, and the scheduler's totals. `arrivals` are in steps.

    With `overlap`, each step is launched before the one before it is collected.
    """
    scheduler = Scheduler(MemoryPlan(blocks), 512, max_num_seqs=32, max_batched_tokens=step_tokens)
    arrivals = arrivals or [0] * len(requests)
    outputs = [[] for _ in requests]
    step = 0
    in_flight = None
    while step <= max(arrivals) or scheduler.sequences:
        for key, (tokens, sampling) in enumerate(requests):
            if arrivals[key] == step:
                sequence = Sequence(("link", key), tokens, len(tokens), sampling)
                scheduler.add(sequence)
                scheduler.enqueue(sequence)
        chunks = scheduler.schedule()
        ending = engine.launch(chunks) if chunks else None
        if overlap:
            ending, in_flight = in_flight, ending
        for sequence, token, extra in scheduler.complete(ending.collect()) if ending else []:
            outputs[sequence.id[1]].append((token, extra.get("score"), extra.get("prompt_scores")))
        step += 1
    return outputs, scheduler.totals


def each_alone(engine):
    return [run(engine, [request])[0][0] for request in REQUESTS]


def assert_scored_as_sampled(engine, requests, outputs):
    for (tokens, sampling), output in zip(requests, outputs, strict=True):
        sample = tokens + [token for token, _, _ in output]
        scoring = Sampling(max_tokens=0, prompt_logprobs=sampling.logprobs)
        [[(_, _, scores)]], _ = run(engine, [(sample, scoring)])
        assert scores[len(tokens) - 1 :] == [score for _, score, _ in output]


def assert_goes_on_elsewhere(engine, other, request, output):
    """Halfway through `output`, `other` takes over: with `engine`'s blocks, and then without."""
    tokens, sampling = request
    half = len(output) // 2
    so_far = tokens + [token for token, _, _ in output[:half]]
    blocks = list(range(blocks_for(len(so_far))))
    whole = replace(chunk(so_far, blocks, sampling=sampling), prompt_len=len(tokens))
    last = len(so_far) - 1

    engine.step([replace(whole, end=last, samples=False)])
    full_attention = [None] if engine.needs.block_bytes else []
    for window in (*full_attention, *engine.needs.window_bytes):
        other.write_blocks(blocks[::-1], bytearray(engine.read_blocks(blocks, window)), window)
    (handed_off,) = other.step([replace(whole, start=last, blocks=blocks[::-1])])
    (moved,) = other.step([whole])
    assert (handed_off.token, handed_off.score) == output[half][:2]
    assert (moved.token, moved.score) == output[half][:2]


@pytest.fixture(scope="module", params=VARIANTS)
def folder(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp(request.param), **VARIANTS[request.param])


@pytest.fixture(scope="module")
def engine(folder):
    return boot(folder)


@pytest.fixture(scope="module")
def alone(engine):
    return each_alone(engine)


def test_in_a_crowd_that_arrives_over_time(engine, alone):
    arrivals = random.Random(0).choices(range(15), k=4 * len(REQUESTS))
    outputs, totals = run(engine, REQUESTS * 4, arrivals=arrivals)
    assert totals.cached_tokens
    assert outputs == alone * 4


@pytest.mark.parametrize("step_tokens", [2, 7, 130])
def test_in_chunks(engine, alone, step_tokens):
    assert run(engine, REQUESTS, step_tokens=step_tokens)[0] == alone


def test_in_overlapped_steps(engine, alone):
    arrivals = range(len(REQUESTS))
    assert run(engine, REQUESTS, step_tokens=50, arrivals=arrivals, overlap=True)[0] == alone


def test_handed_off_and_then_moved(engine, alone, folder):
    other = boot(folder)
    assert_goes_on_elsewhere(engine, other, REQUESTS[4], alone[4])


@pytest.mark.parametrize(
    "options", [{"threads": 2}, {"threads": 5, "deterministic": True}], ids=str
)
def test_on_other_threads(folder, alone, options):
    try:
        assert run(boot(folder, **options), REQUESTS)[0] == alone
    finally:
        torch.set_num_threads(1)


def test_preempted(engine, alone):
    outputs, totals = run(engine, REQUESTS[:4], blocks=14)  # just enough for the prompts
    assert totals.preemptions
    assert outputs == alone[:4]


def test_scoring_a_sample_gives_the_logprobs_that_it_was_sampled_with(engine, alone):
    assert_scored_as_sampled(engine, REQUESTS, alone)


def test_processed_logprobs_and_masks(tiny):
    engine = boot(tiny, logprobs_mode="processed_logprobs")
    masked = [(tokens, replace(each, masks=each.temperature > 0)) for tokens, each in REQUESTS]
    assert run(engine, masked)[0] == each_alone(engine)


def test_on_the_plain_path_a_crowd_changes_the_bits(tiny):
    engine = boot_on_path(tiny, "plain")
    assert run(engine, REQUESTS, step_tokens=7)[0] != each_alone(engine)


def test_tied_alternatives_are_listed_alike_beside_a_row_that_asks_for_more():
    logits = torch.randint(3, (2, 4000), generator=torch.Generator().manual_seed(0)).float()
    tokens = torch.tensor([0, 0])
    (by_itself,) = Scores(logits[:1], tokens[:1], [5], PLAIN_REDUCTIONS).read()
    assert Scores(logits, tokens, [5, 200], PLAIN_REDUCTIONS).read()[0] == by_itself


def test_top_p_measures_a_lone_row_of_a_real_vocabulary_as_in_a_batch():
    rows = torch.rand(8, 150_000, generator=torch.Generator().manual_seed(0))
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert torch.cat([_row_sums(row[None]) for row in rows]).equal(_row_sums(rows))
    finally:
        torch.set_num_threads(threads)


def test_a_worker_whose_steps_vary_does_not_meet_the_demand(tiny):
    usual_run = CompiledStepExecutor.run

    def varying_run(executor, batch):
        return usual_run(executor, batch) + 1e-5 * len(batch.tokens)

    with (
        mock.patch.object(CompiledStepExecutor, "run", varying_run),
        pytest.raises(StartupError, match="logprobs in chunks differ"),
    ):
        boot(tiny, deterministic=True)
