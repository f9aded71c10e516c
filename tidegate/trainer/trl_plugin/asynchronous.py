"""TRL's `AsyncGRPOTrainer`, whose samples come from a child process while it trains."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tidegate.trainer.control import FleetError
from tidegate.trainer.modules import NamedTensors, is_sharded
from tidegate.trainer.trl_plugin import patching
from tidegate.trainer.trl_plugin.keys import take_key_out_of, with_key
from tidegate.trainer.trl_plugin.logprobs import LogprobNeeds
from tidegate.trainer.trl_plugin.run import Run, all_ranks, name_run
from tidegate.trainer.trl_plugin.sampling import (
    Json,
    asking_for_spans,
    asks_for_samples,
    bases_in,
    versions_in,
    was_cut,
)
from tidegate.trainer.trl_plugin.watch import POLL_SECONDS, is_of_run, raise_unless_a_push_helps

_MODULE = "trainer.async_grpo_trainer"

Times = tuple[float, float, float]  # at which a sync's pause, barrier and transfer ended


def plug_in() -> None:
    patching.replace(_MODULE, "WeightTransferClient", lambda **description: None)
    patching.wrap(_MODULE, "AsyncVLLMClient.__init__", _connect)
    patching.wrap(_MODULE, "AsyncGRPOTrainer.__init__", _initialize)
    patching.wrap(_MODULE, "AsyncGRPOTrainer._streaming_iter", _push_instead)
    # TRL's own way with an adapter needs a shared disk, and pauses the fleet for everybody.
    patching.replace(_MODULE, "select_adapter_sync", lambda *_, **__: False)
    patching.wrap(_MODULE, "AsyncGRPOTrainer._sync_weight_merged", _sync_adapter_or_merge)


def _connect(connect: Callable[..., None], client: Any, *args: Any, **options: Any) -> None:
    connect(client, *args, **options)
    client.server_url = with_key(client.server_url)


def _initialize(initialize: Callable[..., None], trainer: Any, *args: Any, **options: Any) -> None:
    initialize(trainer, *args, **options)
    config = trainer.args
    needs = LogprobNeeds.of(vars(config), masks=config.top_p < 1 or config.top_k > 0)
    take_key_out_of(config)
    url = with_key(config.vllm_server_base_url)
    run = Run(name_run(config), url, config.vllm_server_timeout, needs, trainer.model)
    trainer.tidegate_run = run
    if trainer.accelerator.is_main_process:
        trainer.weight_transfer = _Pauses(run)
        worker = trainer.rollout_worker
        worker.start = functools.partial(_start_child, worker, worker.start, run, url)
        worker.check_health = functools.partial(_look_after, trainer, worker.check_health)


def _start_child(worker: Any, start: Callable[[], None], run: Run, url: str) -> None:
    """By now the first push has shown whether the run samples from an adapter."""
    policy = _Policy(run.name, run.watch.adapter, run.watch.base_version)
    worker._loop_cls = functools.partial(_make_checked_loop, worker._loop_cls, policy, url)
    start()


def _sync_adapter_or_merge(
    sync_merged: Callable[[Any, float], Times], trainer: Any, began: float
) -> Times:
    """An adapter needs no pause: its running requests cross over, and no others notice."""
    watch = trainer.tidegate_run.watch
    watch.has_sampled = watch.version is not None  # a step has been taken since that push
    if not _push_adapter(trainer, all_ranks(trainer.accelerator)):
        return sync_merged(trainer, began)
    if trainer.accelerator.is_main_process:
        trainer.model_version += 1
        trainer.rollout_worker.update_model_version(trainer.model_version)
    return began, began, time.time()


def _push_adapter(trainer: Any, ranks: Any) -> bool:
    run: Run = trainer.tidegate_run
    # Once the child asks for an adapter, it goes on doing so.
    return run.push_adapter(trainer.state.global_step, ranks, may_merge=not run.watch.version)


def _push_instead(tensors_of: Callable[[Any], NamedTensors], trainer: Any) -> Iterator[object]:
    """Each rank asks for this iterator once in an update, while the fleet is paused.

    An iterator can't start over when the workers change. So the push is made here, where the
    tensors can be asked for again, and nothing is left to send.
    """
    trainer.tidegate_tensors = functools.partial(tensors_of, trainer)
    _push(trainer, all_ranks(trainer.accelerator))
    return iter(())


def _push(trainer: Any, ranks: Any) -> None:
    trainer.tidegate_run.push(trainer.tidegate_tensors, trainer.state.global_step, ranks)


def _look_after(trainer: Any, check_health: Callable[[float], None], seconds: float) -> None:
    """TRL calls it on the first rank, between two steps, every 5 s for which no sample comes."""
    watch = trainer.tidegate_run.watch
    try:
        watch.can_sample()
    except FleetError as error:
        raise_unless_a_push_helps(error, _why_not_push_alone(trainer))
        if not _push_adapter(trainer, ranks=None):
            _push(trainer, ranks=None)
    check_health(seconds)


def _why_not_push_alone(trainer: Any) -> str | None:
    has_shards = trainer.is_fsdp_enabled or any(map(is_sharded, trainer.model.parameters()))
    if has_shards and trainer.accelerator.num_processes > 1:
        return "its shards can't be gathered while the other ranks wait for rollouts"
    return None


class _Pauses:
    """What remains of TRL's `WeightTransferClient`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._held = contextlib.ExitStack()

    def init_weight_transfer(self) -> None:
        """The first push forms the group."""

    def pause(self) -> None:
        """It keeps the KV, as TRL's own does."""
        self._run.watch.wait_until_pushable()
        self._held.enter_context(self._run.client.paused("keep", clear_cache=False))

    def send_weights(self, nothing: Iterator[object]) -> None:
        """See `_push_instead`."""

    def resume(self) -> None:
        self._held.close()

    def destroy(self) -> None:
        """TRL calls it however training ends, which may be in a pause."""
        with contextlib.suppress(FleetError):
            self._held.close()


# In the child process


@dataclass(frozen=True, slots=True)
class _Policy:
    run_name: str
    adapter: str | None
    base_version: str | None  # beneath the adapter

    def has_sampled(self, reply: Json) -> bool:
        is_ours = all(is_of_run(version, self.run_name) for version in versions_in(reply))
        return is_ours and bases_in(reply) <= {self.base_version}


def _make_checked_loop(
    loop_class: Callable[..., Any], policy: _Policy, url: str, **arguments: Any
) -> Any:
    loop = loop_class(**arguments)
    loop.vllm_server_url = url.rstrip("/")
    loop._post = functools.partial(_post_until_good, loop._post, policy)
    return loop


async def _post_until_good(
    post: Callable[..., Awaitable[Json]], policy: _Policy, path: str, body: Json, *arguments: Any
) -> Json:
    """Only whole samples of this run's own versions go on to the trainer.

    While none does, the trainer's process looks at the fleet, and pushes again or raises.
    """
    if not asks_for_samples(path):
        return await post(path, body, *arguments)
    body = asking_for_spans(path, body) | {"model": policy.adapter or body["model"]}
    while True:
        try:
            reply = await post(path, body, *arguments)
            if policy.has_sampled(reply) and not was_cut(reply):
                return reply
        except Exception as error:  # aiohttp's, which only this trainer of TRL's needs
            if not policy.adapter or getattr(error, "status", None) != 404:
                raise
        await asyncio.sleep(POLL_SECONDS)
