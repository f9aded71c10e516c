"""TRL's `AsyncGRPOTrainer`, whose samples come from a child process while it trains."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator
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
    versions_in,
    was_cut,
)
from tidegate.trainer.trl_plugin.watch import POLL_SECONDS, is_of_run, raise_unless_a_push_helps

_MODULE = "trainer.async_grpo_trainer"


def plug_in() -> None:
    patching.replace(_MODULE, "WeightTransferClient", lambda **description: None)
    patching.wrap(_MODULE, "AsyncVLLMClient.__init__", _connect)
    patching.wrap(_MODULE, "AsyncGRPOTrainer.__init__", _initialize)
    patching.wrap(_MODULE, "AsyncGRPOTrainer._streaming_iter", _push_instead)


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
        worker._loop_cls = functools.partial(_make_checked_loop, worker._loop_cls, run.name, url)
        worker.check_health = functools.partial(_look_after, trainer, worker.check_health)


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
        watch = self._run.watch
        watch.has_sampled = watch.version is not None  # a step has been taken since that push
        watch.wait_until_pushable()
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


def _make_checked_loop(
    loop_class: Callable[..., Any], run_name: str, url: str, **arguments: Any
) -> Any:
    loop = loop_class(**arguments)
    loop.vllm_server_url = url.rstrip("/")
    loop._post = functools.partial(_post_until_good, loop._post, run_name)
    return loop


async def _post_until_good(
    post: Callable[..., Awaitable[Json]], run_name: str, path: str, body: Json, *arguments: Any
) -> Json:
    """Only whole samples of this run's own versions go on to the trainer.

    While none does, the trainer's process looks at the fleet, and pushes again or raises.
    """
    if not asks_for_samples(path):
        return await post(path, body, *arguments)
    while True:
        reply = await post(path, asking_for_spans(path, body), *arguments)
        is_ours = all(is_of_run(version, run_name) for version in versions_in(reply))
        if is_ours and not was_cut(reply):
            return reply
        await asyncio.sleep(POLL_SECONDS)
