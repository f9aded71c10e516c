"""Boots engines and makes their chunks, in place of the worker and the scheduler."""

import functools
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file

from engine_worker.backends.stepped.architecture import read_architecture
from engine_worker.checkpoints.files import in_layout, stored_tensors
from engine_worker.checkpoints.tensor import RawTensor
from engine_worker.engines.interface import EngineOptions
from engine_worker.scheduling.step import Chunk
from engine_worker.torch_engine.engine import TorchEngine
from loadtest.harness.checkpoints import VOCAB_SIZE
from tests.support.families import load_with_transformers
from tidegate.protocol.sampling import Sampling
from tidegate.runtime.worker_settings import WorkerSettings

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "llama": {},
    "llama-tied-biased": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "llama-linear": {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
    "llama-llama3": {"rope_scaling": LLAMA3},
    "llama-yarn": {"rope_scaling": YARN, "max_position_embeddings": 256},
    "llama-odd-heads": {
        "hidden_size": 72,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 24,
    },
    "mistral": {"family": "mistral", "sliding_window": 21},
    "qwen2": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
    "qwen3": {"family": "qwen3", "head_dim": 32},
}
EVERY_SCORE = Sampling(max_tokens=1, temperature=0, logprobs=VOCAB_SIZE, prompt_logprobs=VOCAB_SIZE)


def raw(name, tensor):
    data = tensor.contiguous().view(-1).view(torch.uint8).numpy()
    return RawTensor(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def fill(staged, tensor):
    staged.lend(tensor).write(0, tensor.data)


def stage(target, tensors):
    staged = target.stage()
    for name, tensor in tensors.items():
        fill(staged, raw(name, tensor))
    staged.prepare()
    return staged


def engine_config(folder, model_impl="auto"):
    return read_architecture(folder, WorkerSettings(model_impl=model_impl)).for_engine


def stage_files(target, folder):
    """Under the model's names, whichever the files have."""
    architecture = read_architecture(folder, WorkerSettings())
    shapes = architecture.for_engine.tensor_shapes()
    staged = target.stage()
    for stored in in_layout(stored_tensors(folder), shapes, architecture.naming):
        buffer = staged.lend(stored.incoming())
        if pieces := list(stored.pieces()):
            buffer.write(0, np.concatenate(pieces))
    staged.prepare()
    return staged


def boot(folder, tensors=None, model_impl="auto", **options):
    options = {"max_model_len": 512, "max_num_seqs": 8, "device": "cpu", "threads": 1, **options}
    engine = TorchEngine(engine_config(folder, model_impl), EngineOptions(**options))
    (stage(engine, tensors) if tensors else stage_files(engine, folder)).commit()
    engine.start()
    return engine


def boot_on_path(folder, path):
    """Float32 on the "compiled" path, or on the "plain" one of other types."""
    if path == "compiled":
        return boot(folder)
    with mock.patch("engine_worker.torch_engine.weights.can_compile", return_value=False):
        return boot(folder)


def prompt(length, seed=0):
    return np.random.default_rng([length, seed]).integers(0, VOCAB_SIZE, length).tolist()


def chunk(tokens, blocks, start=0, end=None, sampling=EVERY_SCORE):
    """Some of a prompt, scored if `sampling` asks for that, and sampled if it reaches the end."""
    end = len(tokens) if end is None else end
    return Chunk(
        tokens=tokens,
        prompt_len=len(tokens),
        start=start,
        end=end,
        blocks=list(blocks),
        sampling=sampling,
        choice=0,
        samples=end == len(tokens),
        scores_prompt=sampling.prompt_logprobs is not None,
    )


def logprobs(*results):
    """[positions, vocabulary] from the results of one sequence's chunks under EVERY_SCORE."""
    scores = []
    for result in results:
        assert result.error is None
        scores += [*(result.prompt_scores or []), *([result.score] if result.score else [])]
    return torch.tensor([[logprob for _, logprob in sorted(top)] for _, _, top in scores])


@functools.cache
def reference_model(folder):
    return load_with_transformers(folder)


@torch.inference_mode()
def reference(folder, tokens):
    return reference_model(folder)(torch.tensor([tokens])).logits[0].log_softmax(1)
