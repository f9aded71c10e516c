"""For trainers: push a model's tensors to a fleet, straight from memory, in one call."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, Literal, Self
from urllib.parse import urlencode

import tenacity
import torch

from tidegate.trainer.adapters import ActiveAdapter
from tidegate.trainer.bucket_sender import BucketSender
from tidegate.trainer.configs import check_config, config_of
from tidegate.trainer.control import ControlClient, FleetError
from tidegate.trainer.episodes import Episode
from tidegate.trainer.packing import Buckets
from tidegate.trainer.ranks import push_together
from tidegate.trainer.renewals import DEADLINE_SECONDS, holding_pause, post_when_free, renewing
from tidegate.trainer.tensors import Pass, Pushable, RepeatableTensors, Tensors
from tidegate.transfer.buckets import Backend

__all__ = ["Episode", "FleetError", "Tensors", "TrainerClient"]

# A killed worker spoils one attempt, and stays a member for long enough to spoil the next.
_ATTEMPTS = 4
# A worker joined or left during the push. Another attempt forms a group with the new members.
_RETRIED_CODES = ("group_changed", "world_size_mismatch", "upload_lost")
# On the CPU a bucket should stay in the cache between its uses. On a GPU each bucket costs a few
# turns of the scheduler that the trainer shares with the worker.
_BUCKET_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
_CANCEL_SECONDS = 30


class TrainerClient:
    """Use it from one thread, but for `episode`. It leaves the trainer's process groups alone.

    `master_address` is where the workers reach this process; by default, its address on the route
    to the gateway. By default, a worker on the trainer's own GPU or host reads its memory, and the
    others get broadcasts by NCCL or gloo. With a `backend`, all get broadcasts by that one.
    A push takes two buckets of `bucket_size` bytes. While no gateway answers, a call is tried again
    for `retry_seconds`. The fleet's status and history show `name` as who paused or updated it.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        admin_key: str | None = None,
        master_address: str | None = None,
        master_port: int = 0,
        backend: Literal["gloo", "nccl"] | None = None,
        bucket_size: int | None = None,
        retry_seconds: float = 30,
        name: str | None = None,
    ) -> None:
        if bucket_size is not None and (not isinstance(bucket_size, int) or bucket_size < 1):
            raise ValueError(f"bucket_size is {bucket_size}; it must be a positive int, in bytes")
        self._control = ControlClient(url, admin_key, retry_seconds, name)
        self._master_address = master_address
        self._master_port = master_port
        self._backend = backend
        self._bucket_size = bucket_size
        self._sender: BucketSender | None = None
        self._buckets: Buckets | None = None

    def push(
        self,
        tensors: Pushable,
        version: str | None = None,
        *,
        partial: bool = False,
        ranks: "torch.distributed.ProcessGroup | None" = None,
        check: Callable[[], None] | None = None,
        adapter: str | None = None,
    ) -> str:
        """Replace the fleet's weights, and return their label once every worker has committed.

        `tensors` is a module, a function that returns an iterator of named tensors, or a mapping or
        iterable of them, with a Hugging Face checkpoint's names. What a function yields need last
        only until its next tensor is asked for, and it is called again if the push must start over.

        If the tensors are sharded, every rank calls this: those of `ranks`, or else of the default
        group. A FleetError with a 4xx status means that the old weights serve on.

        With `adapter`, only a PEFT model's active adapter is sent. It is served under that name, in
        the place of any that had it, and the fleet's own weights stay.

        `check` is called once the update is open, so that no other can commit. It may raise.
        """
        if version is not None and not isinstance(version, str):
            raise FleetError(f"version must be a string, not {version!r}", 400)
        if adapter is not None and partial:
            raise ValueError("an adapter is always pushed whole, so `partial` can't go with it")

        def check_all() -> None:
            if config := config_of(tensors):
                check_config(config, self._control.get("/server_info"))
            if check:
                check()

        on_every_rank = ranks is not None
        if adapter is None:
            repeatable = RepeatableTensors(tensors)
            push_once = functools.partial(self._push_once, version, partial, check_all)
        else:
            active = ActiveAdapter(tensors)
            on_every_rank |= active.is_sharded
            repeatable = RepeatableTensors(active.tensors)
            push_once = functools.partial(self._push_adapter, active, adapter, version, check_all)

        def attempt() -> str:
            with repeatable.one_pass(on_every_rank=on_every_rank) as each:
                push = functools.partial(push_once, each)
                return push_together(ranks, each, push) if each.on_every_rank else push()

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_workers_changed),
            stop=tenacity.stop_after_attempt(_ATTEMPTS),
            reraise=True,
        )
        return retrying(attempt)

    def update_from_disk(self, path: str, version: str | None = None) -> str:
        body = {"model_path": path, "weight_version": version}
        reply = post_when_free(self._control, "/update_weights_from_disk", body)
        return str(reply["weight_version"])

    def load_adapter(
        self, name: str, path: str | os.PathLike[str], version: str | None = None
    ) -> str:
        """From a hub id or a PEFT folder that the workers can read. Returns the adapter's label."""
        body = {"lora_name": name, "lora_path": os.fspath(path), "weight_version": version}
        reply = self._control.post("/load_lora_adapter", body, repeatable=True)
        return str(reply["weight_version"])

    def unload_adapter(self, name: str) -> None:
        """Its running requests finish, and new ones get 404."""
        self._control.post("/unload_lora_adapter", {"lora_name": name})

    def prepare(self, path: str, *, revision: str | None = None) -> None:
        """Have every worker stage a checkpoint while the fleet stays ready.

        A `rollout` or an `update_from_disk` of the same path then only commits.
        """
        body = {"model_path": path, "revision": revision}
        self._control.post("/prepare_weights", body, repeatable=True)

    def cancel_prepare(self) -> None:
        """Drop what is prepared. A `rollout` that is still preparing fails."""
        self._control.post("/cancel_prepare_weights", repeatable=True)

    def rollout(self, path: str, version: str | None = None, *, revision: str | None = None) -> str:
        """Prepare a checkpoint and commit it. Returns the fleet's label."""
        body = {"model_path": path, "revision": revision, "weight_version": version}
        return str(self._control.post("/roll_out_weights", body, repeatable=True)["weight_version"])

    def rollback(self) -> str:
        """Return to the weights before the last commit, and to their label, which is returned."""
        return str(self._control.post("/roll_back_weights")["weight_version"])

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Have a worker write the live weights as a checkpoint, in a folder of its own machine."""
        self._control.post("/save_weights", {"path": os.fspath(folder)})

    def history(self) -> list[dict[str, Any]]:
        """The last updates, the newest first."""
        updates: list[dict[str, Any]] = self._control.get("/weight_history")["updates"]
        return updates

    def cancel(self) -> None:
        """Roll back the open update, such as one that an earlier run left behind."""
        self._control.post("/cancel_weight_update", repeatable=True)

    def pause(
        self, mode: Literal["abort", "wait", "keep"] = "abort", *, clear_cache: bool = True
    ) -> None:
        """It lasts until a resume, even if this process dies. See `paused`."""
        self._control.post(f"/pause?mode={mode}&clear_cache={clear_cache}", repeatable=True)

    def paused(
        self, mode: Literal["abort", "wait", "keep"] = "abort", *, clear_cache: bool = True
    ) -> contextlib.AbstractContextManager[None]:
        """A pause for the length of a `with` block. It ends by itself if this process dies."""
        return holding_pause(self._control, mode, clear_cache)

    def resume(self) -> None:
        self._control.post("/resume", repeatable=True)

    def episode(
        self,
        model: str | None = None,
        *,
        sampling: Mapping[str, float] | None = None,
        token_budget: int | None = None,
        time_limit: float | None = None,
    ) -> Episode:
        """For `with` or `async with`. What an agent does at its `base_url` is recorded.

        The model or adapter, and each field of `sampling`, hold whatever the agent asks for.
        `token_budget` is for all of its output, and `time_limit` is in seconds.
        """
        terms = {
            "model": model,
            "sampling": dict(sampling or {}),
            "token_budget": token_budget,
            "time_limit": time_limit,
        }
        return Episode(self._control, terms)

    def close(self) -> None:
        self._leave_group()
        self._give_back_buckets()
        self._control.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self.close()

    def _push_adapter(
        self,
        adapter: ActiveAdapter,
        name: str,
        version: str | None,
        check: Callable[[], None],
        tensors: Pass,
    ) -> str:
        check()
        query = {"lora_name": name} | ({} if version is None else {"weight_version": version})
        body = adapter.body(tensors)
        reply = self._control.post(f"/push_lora_adapter?{urlencode(query)}", body, repeatable=True)
        return str(reply["weight_version"])

    def _push_once(
        self, version: str | None, partial: bool, check: Callable[[], None], tensors: Pass
    ) -> str:
        control = self._control
        started = post_when_free(control, f"/start_weight_update?lease={DEADLINE_SECONDS}")
        update = {"update_id": started["update_id"]}
        try:
            # If the update has gone, the next call says why, so a renewal's failure is ignored.
            with renewing(control, "/renew_weight_update", update | {"lease": DEADLINE_SECONDS}):
                check()
                self._send(started, tensors)
                body = update | {"weight_version": version, "partial": partial}
                finished = control.post("/finish_weight_update", body, repeatable=True)
            return str(finished["weight_version"])
        except BaseException:
            # An update that is left open holds up the fleet, so it is rolled back even on Ctrl-C.
            with contextlib.suppress(FleetError):
                control.post_once("/cancel_weight_update", update, _CANCEL_SECONDS)
            self._leave_group()
            raise

    def _send(self, started: dict[str, Any], tensors: Pass) -> None:
        update_id = started["update_id"]
        group_id = started["group_id"]
        if not self._sender or group_id is None or self._sender.group_id != group_id:
            self._leave_group()
            self._sender = self._new_sender(started["workers"], tensors.device)
            self._sender.form_group(update_id, self._backend)
        self._sender.send(update_id, tensors)

    def _new_sender(self, workers: int, device: torch.device) -> BucketSender:
        device = _sending_device(self._backend, device)
        if not self._buckets or self._buckets.device != device:
            self._give_back_buckets()
            size = self._bucket_size or _BUCKET_BYTES[device.type]
            self._buckets = Buckets.take(size, device, share=self._backend is None)
        return BucketSender(
            self._control, self._master_address, self._master_port, workers, self._buckets
        )

    def _give_back_buckets(self) -> None:
        if self._buckets:
            self._buckets.give_back()
        self._buckets = None

    def _leave_group(self) -> None:
        if self._sender:
            self._sender.close()
        self._sender = None


def _sending_device(backend: Backend | None, tensor_device: torch.device) -> torch.device:
    if tensor_device.type == "cuda" and backend != "gloo":
        return tensor_device
    if backend == "nccl" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _workers_changed(error: BaseException) -> bool:
    return isinstance(error, FleetError) and error.code in _RETRIED_CODES
