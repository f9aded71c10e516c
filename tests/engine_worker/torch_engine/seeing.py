"""Gives prompts with images to a real engine and scheduler."""

import asyncio
import hashlib
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from engine_worker.backends.stepped.images import ImagePreparer
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from tests.engine_worker.checkpoints.folders import load
from tests.engine_worker.torch_engine.agreement import TOLERANCE
from tests.support.families import load_with_transformers
from tests.support.vision import (
    VISION_FAMILIES,
    greedy_reference,
    inputs_for,
    picture,
)
from tidegate.protocol.image_files import read_image
from tidegate.protocol.images import PromptImage
from tidegate.protocol.sampling import Sampling

GREEDY = Sampling(max_tokens=6, temperature=0, logprobs=0)
TWO_IMAGES = (picture(0, 48, 32), picture(1, 24, 56))
_keys = itertools.count()


class Served:
    """A worker's engine and scheduler, without its event loop."""

    def __init__(self, folder, family, **settings):
        self.folder = folder
        self.placeholder = VISION_FAMILIES[family][3]
        self.loaded = load(folder, max_model_len=512, kv_cache_memory=4 << 20, **settings)
        assert self.loaded.card.no_images is None
        self.engine = self.loaded.weight_holder
        self.tower = self.engine.images.tower
        self.restart()

    def restart(self, step_tokens=512, *, in_pieces=False):
        """With nothing cached. Unless `in_pieces`, steps encode their own images, as on a GPU."""
        is_encoded = self.engine.images.is_encoded if in_pieces else None
        self.scheduler = Scheduler(self.engine._plan, 512, 8, step_tokens, is_encoded=is_encoded)
        self.preparer = ImagePreparer(self.engine.images, self.scheduler)
        self.engine.images.forget()
        self.engine.images._prepared.clear()  # an earlier test's mock may still hold some
        self.logprobs = {}

    def inputs(self, files, folder=None):
        text = "Here is " + "".join(f"{self.placeholder} and then " for _ in files) + "a question."
        return inputs_for(folder or self.folder, text, files)

    def hold(self, files, choices=1, sampling=GREEDY):
        """The sequences, and their images as a gateway describes them."""
        tokens = self.inputs(files)["input_ids"][0].tolist()
        token_id = self.loaded.card.images.token_id
        places = (place for place, token in enumerate(tokens) if token == token_id)
        images = []
        for file in files:
            size = read_image(file).size
            own = list(itertools.islice(places, self.engine.images.layout(*size).tokens))
            digest = hashlib.sha256(file).hexdigest()
            images.append(PromptImage(digest, own[0], own[-1] + 1, *size, file))
        sequences = [
            Sequence(("link", next(_keys)), tokens, len(tokens), sampling) for _ in range(choices)
        ]
        for sequence in sequences:
            self.scheduler.add(sequence)
        return sequences, tuple(images)

    def prepare(self, sequences, images):
        return asyncio.run(self.preparer.prepare(sequences, images))

    def submit(self, files, **options):
        sequences, images = self.hold(files, **options)
        assert self.prepare(sequences, images) is None
        for sequence in sequences:
            self.scheduler.enqueue(sequence)
        return sequences

    def step(self):
        chunks = self.scheduler.schedule()
        results = self.engine.step(chunks)
        assert not self.scheduler.note_launch()
        for each, result in zip(chunks, results, strict=True):
            if result.score:
                self.logprobs.setdefault(id(each.tokens), []).append(result.score[0])
        self.scheduler.complete(results)

    def finish(self):
        while self.scheduler.sequences:
            self.step()

    def check(self, sequences, files, folder=None):
        self.finish()
        tokens, logprobs = greedy_reference(folder or self.folder, self.inputs(files), 6)
        for sequence in sequences:
            assert sequence.tokens[sequence.prompt_len :] == tokens
            found = self.logprobs.pop(id(sequence.tokens))
            assert found == pytest.approx(logprobs, abs=TOLERANCE)

    def errors_of_scores(self, files):
        """For each token of the prompt, how far its logprob is from transformers'."""
        (sequence,) = self.submit(files, sampling=replace(GREEDY, prompt_logprobs=0))
        scores = sequence.prompt_scores
        self.finish()
        inputs = self.inputs(files)
        with torch.inference_mode():
            logits = load_with_transformers(self.folder)(**inputs).logits[0, :-1]
        expected = logits.log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])[:, 0]
        return (torch.tensor([score[0] for score in scores]) - expected).abs()

    def counting_encodes(self):
        return mock.patch.object(self.tower, "encode", wraps=self.tower.encode)
