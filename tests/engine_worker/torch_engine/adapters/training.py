"""Adapters that PEFT itself makes, saves and runs, and an engine that serves them."""

import contextlib
import itertools
import warnings
from dataclasses import replace
from unittest import mock

import torch

from engine_worker.checkpoints.lora_folder import read_lora
from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.scheduling.step import Adapter
from engine_worker.torch_engine import weights as torch_weights
from tests.engine_worker.checkpoints.folders import load
from tests.engine_worker.torch_engine.agreement import TOLERANCE
from tests.engine_worker.torch_engine.driving import chunk, logprobs, prompt, reference
from tests.support.families import load_with_transformers


class Trained:
    def __init__(self, base, folder, seed=0, **fields):
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | fields)
        torch.manual_seed(seed)
        with warnings.catch_warnings(action="ignore"):
            self.model = get_peft_model(load_with_transformers(base), config).eval()
            # Text sends no gradient into a vision tower.
            for name, tensor in self.model.named_parameters():
                if ".lora_" in name and "vis" not in name:
                    tensor.data += 0.05 * torch.randn_like(tensor)
            self.model.save_pretrained(folder)
        self.folder = folder

    @torch.inference_mode()
    def logprobs(self, tokens):
        return self.model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(1)


class Serving:
    def __init__(self, base, *, in_slots=False, is_plain=False, **settings):
        """With `in_slots`, the CPU applies adapters as a GPU does."""
        self.base = base
        no_compiling = mock.patch.object(torch_weights, "can_compile", return_value=False)
        with no_compiling if in_slots or is_plain else contextlib.nullcontext():
            self.loaded = load(base, enable_lora=True, max_num_seqs=8, **settings)
        engine = self.engine = self.loaded.weight_holder
        if in_slots:
            dtype, device = engine._model.dtype, engine._device
            engine._adapters.use_slots(engine._options, dtype, device, Fallbacks(are_fatal=True))

    def load(self, folder):
        lora = read_lora(str(folder), self.loaded.spec, self.engine._options.max_lora_rank)
        return Adapter("name", 1, "version", self.engine.load_adapter(lora))

    def run(self, adapters):
        """A prompt for each, through steps of prefills, of decodes, and of both."""
        prompts = [prompt(14, seed) for seed in range(len(adapters))]
        cuts = itertools.cycle([(0, 5, 6, 7, 14), (0, 1, 9, 10, 14), (0, 11, 12, 13, 14)])
        chunks = []
        for index, (tokens, adapter) in enumerate(zip(prompts, adapters, strict=True)):
            place = len(adapters) - 1 - index  # so a recurrent layer takes the decodes backwards
            own = [chunk(tokens, [place], *span) for span in itertools.pairwise(next(cuts))]
            chunks.append([replace(each, adapter=adapter, slot=place) for each in own])
        steps = [self.engine.step(list(step)) for step in zip(*chunks, strict=True)]
        return zip(prompts, zip(*steps, strict=True), strict=True)

    def assert_matches(self, trained, adapters=None, tolerance=TOLERANCE):
        """In one batch. None stands for the base model."""
        loaded = {each: self.load(each.folder) for each in trained if each and not adapters}
        runs = self.run(adapters or [loaded.get(each) for each in trained])
        for each, (tokens, results) in zip(trained, runs, strict=True):
            of_base = reference(self.base, tokens)
            expected = each.logprobs(tokens) if each else of_base
            assert not each or (expected - of_base).abs().max() > 100 * TOLERANCE
            torch.testing.assert_close(logprobs(*results), expected, atol=tolerance, rtol=0)
