"""The torch engine gives transformers' logprobs, however a sequence is scheduled."""

from collections import deque

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from loadtest.harness.checkpoints import write_checkpoint
from tests.engine_worker.torch_engine.driving import boot
from tidegate.protocol.sampling import Sampling

PROMPTS = [
    [3 + (7 * position + shift) % 250 for position in range(length)]
    for shift, length in ((0, 45), (0, 38), (9, 20))
]
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 24},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
}
# Blocks, sequences and tokens per step; then the total that shows that the case arose.
SCHEDULES = {
    "alone": ((64, 1, 512), "generated_tokens"),
    "batched": ((64, 8, 512), "generated_tokens"),
    "chunked": ((64, 8, 7), "generated_tokens"),
    "preempted": ((7, 8, 512), "preemptions"),
    "from the prefix cache": ((64, 1, 512), "cached_tokens"),
}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=FAMILIES)
def models(request, tmp_path_factory):
    folder = write_checkpoint(
        tmp_path_factory.mktemp(request.param), request.param, **FAMILIES[request.param]
    )
    engine = boot(folder, max_model_len=1024)
    return engine, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def outputs_of(scheduler, engine, most_in_flight):
    in_flight = deque()
    while scheduler.sequences:
        while len(in_flight) < most_in_flight and (chunks := scheduler.schedule()):
            in_flight.append(engine.launch(chunks))
        yield from scheduler.complete(in_flight.popleft().collect())


@pytest.mark.parametrize("most_in_flight", [1, 2], ids=["in turn", "overlapped"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_logprob_matches_transformers(models, schedule, most_in_flight):
    engine, reference = models
    (blocks, *limits), total = SCHEDULES[schedule]
    scheduler = Scheduler(MemoryPlan(blocks), 1024, *limits)
    vocabulary = reference.config.vocab_size
    sampling, rows = Sampling(max_tokens=40, temperature=0, logprobs=vocabulary), {}
    for key, prompt in enumerate(PROMPTS):
        salt = "" if total == "cached_tokens" else str(key)
        sequence = Sequence(("link", key), list(prompt), len(prompt), sampling, cache_salt=salt)
        scheduler.add(sequence)
        scheduler.enqueue(sequence)
    for sequence, _, extra in outputs_of(scheduler, engine, most_in_flight):
        rows.setdefault(sequence, []).append([logprob for _, logprob in sorted(extra["score"][2])])
    assert getattr(scheduler.totals, total) and len(rows) == len(PROMPTS)
    for sequence, logprobs in rows.items():
        with torch.no_grad():
            expected = (
                reference(torch.tensor([sequence.tokens]))
                .logits[0, sequence.prompt_len - 1 : -1]
                .log_softmax(-1)
            )
        torch.testing.assert_close(torch.tensor(logprobs), expected, atol=2e-4, rtol=0)
