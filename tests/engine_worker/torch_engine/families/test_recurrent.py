"""Recurrent and latent families give transformers' logprobs, however a sequence is scheduled."""

import pytest
import torch

from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from engine_worker.updates.saving import save_checkpoint
from loadtest.harness.checkpoints import VOCAB_SIZE
from tests.engine_worker.checkpoints.folders import load
from tests.engine_worker.torch_engine.agreement import TOLERANCE
from tests.engine_worker.torch_engine.driving import prompt, reference, tensors_of
from tests.engine_worker.torch_engine.families.test_saving import assert_same_model
from tests.engine_worker.torch_engine.families.test_updates import update
from tests.support.families import (
    LATENT_FAMILIES,
    OTHER_RECURRENT_FAMILIES,
    RECURRENT_FAMILIES,
    save_family,
    tiny_model,
)
from tidegate.protocol.sampling import Sampling

BLOCKS = 32


class Worker:
    """A real engine under a real scheduler, which checks every logprob that they give."""

    def __init__(self, loaded, folder, blocks=BLOCKS, step_tokens=512):
        self._engine = loaded.weight_holder
        self._folder = folder
        slots = 12 if self._engine.needs.state_bytes else 0
        self._scheduler = Scheduler(MemoryPlan(blocks, slots=slots), 128, 4, step_tokens)
        self.totals = self._scheduler.totals

    def answer(self, *prompts, length=5, choices=1, earlier_output=(), **settings):
        """Returns each sequence's tokens."""
        sampling = Sampling(max_tokens=length, seed=1, logprobs=VOCAB_SIZE, **settings)
        scores = {}
        for number, tokens in enumerate(prompts):
            for choice in range(choices):
                key = ("link", number * choices + choice)
                sequence = Sequence(key, [*tokens, *earlier_output], len(tokens), sampling, choice)
                scores[sequence] = []
                self._scheduler.add(sequence)
                self._scheduler.enqueue(sequence)
        while self._scheduler.sequences:
            results = self._engine.step(self._scheduler.schedule())
            for sequence, _, extra in self._scheduler.complete(results):
                scores[sequence] += [*extra.get("prompt_scores", []), extra["score"]]

        for sequence, rows in scores.items():
            assert sequence.output_len == length
            found = torch.tensor([[logprob for _, logprob in sorted(top)] for _, _, top in rows])
            expected = reference(self._folder, sequence.tokens)[-1 - len(rows) : -1]
            torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=0)
        return [sequence.tokens for sequence in scores]


@pytest.fixture(
    scope="module", params=[*RECURRENT_FAMILIES, *LATENT_FAMILIES, *OTHER_RECURRENT_FAMILIES]
)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp(family), family)


@pytest.fixture(scope="module")
def loaded(folder):
    return load(folder, max_num_seqs=8, kv_cache_memory=16 << 20)


def test_alone_with_its_prompt_scored(loaded, folder):
    Worker(loaded, folder).answer(prompt(70), prompt_logprobs=VOCAB_SIZE)


def test_short_beside_long(loaded, folder):
    Worker(loaded, folder).answer(prompt(1), prompt(90), prompt(2), prompt(17))


def test_chunked(loaded, folder):
    Worker(loaded, folder, step_tokens=7).answer(prompt(9), prompt(30))


def test_choices_and_a_next_turn_from_the_cache(loaded, folder):
    worker = Worker(loaded, folder)
    first, second = worker.answer(prompt(42), length=8, choices=2)
    assert first != second
    assert worker.totals.prefilled_tokens == 42 + 10
    worker.answer(first + prompt(70))
    assert worker.totals.prefilled_tokens == 42 + 10 + 2 + 70


def test_preempted(loaded, folder):
    worker = Worker(loaded, folder, blocks=4)
    worker.answer(prompt(30), prompt(29), length=6)
    assert worker.totals.preemptions


def test_moved(loaded, folder):
    (whole,) = Worker(loaded, folder).answer(prompt(20), length=6)
    assert Worker(loaded, folder).answer(prompt(20), length=6, earlier_output=whole[20:23]) == [
        whole
    ]


def test_after_a_push_by_held_names_and_by_saved_ones(loaded, folder, family, tmp_path):
    update(loaded, tiny_model(family, seed=1).state_dict().items())
    try:
        Worker(loaded, save_family(tmp_path, family, seed=1)).answer(prompt(20))
    finally:
        update(loaded, tensors_of(folder).items())
    Worker(loaded, folder).answer(prompt(20))


def test_transformers_loads_what_is_saved(loaded, folder, tmp_path):
    live = map(loaded.weight_holder.export, loaded.spec.shapes)
    save_checkpoint(tmp_path, live, loaded.spec, folder)
    assert_same_model(tmp_path, folder)
