"""Editing a checkpoint's folder, and loading it as a worker does."""

import json
import shutil
from dataclasses import replace

import torch

from engine_worker.backends.stepped.loading import load_engine
from engine_worker.backends.vllm.attaching import read_spec
from engine_worker.backends.vllm.spool import index_checkpoint
from engine_worker.checkpoints.stored import tensors_in
from engine_worker.checkpoints.tokenizer import read_text_settings
from engine_worker.scheduling.pools import Pools
from engine_worker.scheduling.step import blocks_for
from tests.engine_worker.torch_engine.driving import chunk, logprobs, prompt, reference
from tidegate.runtime.worker_settings import WorkerSettings


def edit_json(path, without=(), **changes):
    before = json.loads(path.read_text()) if path.exists() else {}
    kept = {name: value for name, value in before.items() if name not in without}
    path.write_text(json.dumps(kept | changes))


def with_config(source, folder, **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", **changes)
    return folder


def load(folder, **settings):
    defaults = {"device": "cpu", "threads": 1, "kv_cache_memory": 1 << 20, "max_model_len": 128}
    return load_engine(str(folder), WorkerSettings(**defaults | settings), thread=None)


def sidecar_spec(folder):
    boot, _ = index_checkpoint(folder)
    return read_spec(folder, boot, read_text_settings(folder))


def stored_in(folder):
    return tensors_in(folder / "model.safetensors")


def contents(tensors):
    """Each tensor's type, shape and bytes, by name."""
    found = {}
    for tensor in tensors:
        assert tensor.name not in found
        data = b"".join(path.read_bytes()[begin:end] for path, begin, end in tensor.extents)
        found[tensor.name] = (tensor.dtype, tensor.shape, data)
    return found


def step_alone(loaded, tokens):
    """On what the pools lend: where they share memory, the same number may be the same bytes."""
    engine = loaded.weight_holder
    pools = Pools(engine._plan)
    spares = [pools.take_spare() for _ in range(blocks_for(len(tokens)))]
    blocks = [spare.blocks[0] for spare in spares]
    window_blocks = {
        window: [spare.window_blocks[window][0] for spare in spares]
        for window in spares[0].window_blocks
    }
    slot = spares[0].slots[0] if pools.states else 0
    return engine.step([replace(chunk(tokens, blocks), window_blocks=window_blocks, slot=slot)])


def assert_computes_as_transformers(folder):
    tokens = prompt(40)
    results = step_alone(load(folder), tokens)
    torch.testing.assert_close(logprobs(*results), reference(folder, tokens), atol=1e-4, rtol=0)


def saved_again(source, folder, **options):
    """The model as transformers saves it, with its configs and without its tokenizer."""
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(source).save_pretrained(folder, **options)
    return folder
