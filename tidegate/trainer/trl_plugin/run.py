"""One training run: its name, and its pushes, of only an adapter where the fleet can serve it."""

import functools
import itertools
import logging
import re
import secrets
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tidegate.trainer.adapters import ActiveAdapter, NotAnAdapter, check_base
from tidegate.trainer.client import TrainerClient
from tidegate.trainer.configs import check_config, config_of
from tidegate.trainer.control import ControlClient, FleetError
from tidegate.trainer.modules import NamedTensors
from tidegate.trainer.ranks import on_first_rank
from tidegate.trainer.trl_plugin.logprobs import LogprobNeeds
from tidegate.trainer.trl_plugin.watch import Watch

log = logging.getLogger("tidegate.trainer")

_ATTEMPTS = 5
_LONGEST_NAME = 64
_UNLOAD_SECONDS = 30
_ADAPTER_REFUSALS = ("adapters_not_enabled", "base_differs", "rejected")


def name_run(config: Any) -> str:
    """From TRL's config, if there is one. The random end tells two launches of a script apart."""
    name = Path(config.run_name or config.output_dir).absolute().name if config else "trl"
    return f"{name[:_LONGEST_NAME]}-{secrets.token_hex(3)}"


def all_ranks(accelerator: Any) -> Any:
    return torch.distributed.group.WORLD if accelerator.num_processes > 1 else None


class Run:
    """Every rank has one, and only the first rank's talks to the fleet."""

    def __init__(
        self, name: str, url: str, timeout: float, needs: LogprobNeeds, model: object
    ) -> None:
        self.name = name
        self.timeout = timeout
        self.client = TrainerClient(url, retry_seconds=timeout, name=f"TRL run {name}")
        # For samples and looks at the fleet, which have their own ways of trying again.
        self.control = ControlClient(url, None, retry_seconds=0, name=f"TRL run {name}")
        self.watch = Watch(self.control, name, timeout)
        self._needs = needs
        self._model = model
        self._config = config_of(model)
        self.may_push_adapter = hasattr(model, "peft_config")
        self._unload: Callable[[], object] = lambda: None
        weakref.finalize(self, self.client.close).atexit = False

    def push(self, tensors: Callable[[], NamedTensors], step: int, ranks: Any) -> None:
        """Each of `ranks` calls it, since TRL's iterators gather."""

        def weights() -> NamedTensors:
            # TRL also lists buffers of integers, which are no weights.
            return ((name, tensor) for name, tensor in tensors() if tensor.is_floating_point())

        self._push(weights, step, ranks)

    def push_adapter(self, step: int, ranks: Any, *, may_merge: bool = True) -> bool:
        """As `push`. False means that this run must push all of its weights, from now on."""
        if not self.may_push_adapter:
            return False
        try:
            if not self.watch.adapter:
                self._persist(functools.partial(self._begin_adapter, ranks), step, ranks)
            self._push(self._model, step, ranks)
        except (FleetError, NotAnAdapter) as error:
            is_refused = isinstance(error, NotAnAdapter) or error.code in _ADAPTER_REFUSALS
            if not is_refused or not may_merge:
                raise
            self.end()
            on_first_rank(ranks, functools.partial(self._check_merging_harms_nobody, error))
            self.may_push_adapter = False
        return self.may_push_adapter

    def end(self) -> None:
        """Unload the run's adapter, if it has one. Sampling again takes another push."""
        self._unload()
        if self.watch.adapter:
            self.watch.adapter = self.watch.version = self.watch.base_version = None

    def _begin_adapter(self, ranks: Any) -> None:
        name = re.sub(r"[^\w.-]", "-", self.name)
        on_first_rank(ranks, self._check_takes_adapters)
        base = ActiveAdapter(self._model).base_samples()

        def begin() -> None:
            self.watch.wait_until_weights_are_held()
            base_version = self.control.get("/weight_info")["weight_version"]
            check_base(base, self.control)
            self.watch.base_version = base_version
            # A loop of the user's own has no end that we see, other than the program's.
            self._unload = weakref.finalize(self, _unload, self.control, name)

        on_first_rank(ranks, begin)
        self.watch.adapter = name

    def _check_takes_adapters(self) -> None:
        if not self.control.get("/server_info")["vllm_config"]["lora_config"]:
            raise FleetError("its workers lack --enable-lora", 400, "adapters_not_enabled")

    def _check_merging_harms_nobody(self, cause: Exception) -> None:
        adapters = [each["name"] for each in self.control.get("/status").get("adapters", ())]
        if adapters:
            message = (
                f"the fleet can't serve this run's adapter: {cause}. Merging it would change the "
                f"weights beneath the adapter {adapters[0]!r}, so give this run a fleet of its own"
            )
            raise FleetError(message, 400)
        log.warning("Merging the adapter, because the fleet can't serve it: %s", cause)

    def _push(self, tensors: Any, step: int, ranks: Any) -> None:
        watch = self.watch
        label = f"{self.name}-step-{step}"

        def push() -> None:
            on_first_rank(ranks, self._check_fleet)
            watch.version = self.client.push(
                tensors, label, adapter=watch.adapter, ranks=ranks, check=watch.check_owner
            )

        self._persist(push, step, ranks)

    def _persist(self, action: Callable[[], None], step: int, ranks: Any) -> None:
        """It outlasts a fleet's restart."""
        for attempt in itertools.count(1):
            on_first_rank(ranks, self.watch.wait_until_pushable)
            try:
                action()
                return
            except FleetError as error:
                if attempt == _ATTEMPTS or not _may_pass(error):
                    raise
                log.warning("Pushing step %d again, because %s", step, error)
                time.sleep(attempt)

    def _check_fleet(self) -> None:
        """Before each push, since a fleet may come back from a restart with other flags."""
        server_info = self.control.get("/server_info")
        if problem := self._needs.why_unmet(server_info):
            raise FleetError(problem, 400)
        if self._config:
            check_config(self._config, server_info)


def _unload(control: ControlClient, name: str) -> None:
    try:
        control.post_once("/unload_lora_adapter", {"lora_name": name}, _UNLOAD_SECONDS)
    except FleetError as error:
        if error.code != "adapter_not_found":
            log.warning("`tidegate unload %s` may be needed, because %s", name, error)


def _may_pass(error: FleetError) -> bool:
    """A process died or restarted, or another update was in the way."""
    if error.code == "wrong_weight_version":
        return False
    return error.status is None or error.status == 409 or error.status >= 500
