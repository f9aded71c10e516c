"""Lets TRL's trainers send their weights with `TrainerClient`, in place of vLLM's package and NCCL.

TRL has no hook for this, so a few of its names are replaced. Generation still goes through TRL's
own clients, and TRL still gathers and merges the tensors.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tidegate.trainer.client import Tensors, TrainerClient


@functools.cache
def plug_into_trl() -> None:
    """Call it before making a trainer. The admin key goes in the URL: http://trl:KEY@host:8000."""
    generation = "generation.vllm_generation"
    for module in (generation, "generation.vllm_client", "trainer.grpo_trainer"):
        _replace(module, "is_vllm_available", lambda _: lambda min_version=None: True)
    _replace("generation.vllm_client", "VLLMClient.init_communicator", lambda _: _do_nothing)
    _replace(generation, "VLLMGeneration._init_vllm", _only_with_a_server)
    _replace(generation, "VLLMGeneration.sync_weights", lambda _: _sync_weights)

    asynchronous = "trainer.async_grpo_trainer"
    _replace(asynchronous, "WeightTransferClient", lambda _: _Pauses)
    _replace(asynchronous, "AsyncGRPOTrainer._streaming_iter", _pushing_instead)


def _replace(module: str, name: str, replacement_for: Callable[[Any], Any]) -> None:
    *owners, attribute = name.split(".")
    try:
        owner = functools.reduce(getattr, owners, importlib.import_module(f"trl.{module}"))
        original = getattr(owner, attribute)
    except (ImportError, AttributeError) as error:
        raise ImportError(f"the plug-in is written for TRL 1.20, and needs its {name}") from error
    setattr(owner, attribute, replacement_for(original))


def _do_nothing(*arguments: object, **options: object) -> None:
    return None


def _push(url: str, accelerator: Any, tensors: Callable[[], Tensors]) -> None:
    """Every rank calls it, since TRL's iterators gather."""
    ranks = torch.distributed.group.WORLD if accelerator.num_processes > 1 else None
    _client_for(url).push(tensors, ranks=ranks)


@functools.cache
def _client_for(url: str) -> TrainerClient:
    """One for the life of the process, which keeps its group from step to step."""
    return TrainerClient(url)


# GRPOTrainer and RLOOTrainer


def _only_with_a_server(initialize: Callable[[Any], None]) -> Callable[[Any], None]:
    def check_and_initialize(generation: Any) -> None:
        if generation.mode != "server":
            raise ValueError('to train against Tidegate, set vllm_mode="server"')
        initialize(generation)

    return check_and_initialize


def _sync_weights(generation: Any) -> None:
    """A commit empties the prefix cache by itself."""
    url = generation.server_base_url or f"http://{generation.server_host}:{generation.server_port}"
    _push(url, generation.accelerator, generation._iter_named_params)


# AsyncGRPOTrainer


def _pushing_instead(tensors_of: Callable[[Any], Tensors]) -> Callable[[Any], Iterator[object]]:
    """Each rank asks for this iterator once in an update, while the fleet is paused.

    An iterator can't start over when the workers change. So the push is made here, where the
    tensors can be asked for again, and nothing is left to send.
    """

    def push(trainer: Any) -> Iterator[object]:
        tensors = functools.partial(tensors_of, trainer)
        _push(trainer.args.vllm_server_base_url, trainer.accelerator, tensors)
        return iter(())

    return push


class _Pauses:
    """What remains of TRL's `WeightTransferClient`."""

    send_weights = _do_nothing
    destroy = _do_nothing

    def __init__(self, vllm_client: Any, **description: object) -> None:
        self.init_weight_transfer = vllm_client.wait_for_server_ready
        self.pause = vllm_client.pause
        self.resume = vllm_client.resume
