"""One training run: its name, and its pushes."""

import itertools
import logging
import secrets
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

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
        self._config = config_of(model)
        weakref.finalize(self, self.client.close).atexit = False

    def push(self, tensors: Callable[[], NamedTensors], step: int, ranks: Any) -> None:
        """Each of `ranks` calls it, since TRL's iterators gather. It outlasts a fleet's restart."""

        def weights() -> NamedTensors:
            # TRL also lists buffers of integers, which are no weights.
            return ((name, tensor) for name, tensor in tensors() if tensor.is_floating_point())

        label = f"{self.name}-step-{step}"
        for attempt in itertools.count(1):
            on_first_rank(ranks, self.watch.wait_until_pushable)
            try:
                on_first_rank(ranks, self._check_fleet)
                self.watch.version = self.client.push(
                    weights, label, ranks=ranks, check=self.watch.check_owner
                )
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


def _may_pass(error: FleetError) -> bool:
    """A process died or restarted, or another update was in the way."""
    if error.code == "wrong_weight_version":
        return False
    return error.status is None or error.status == 409 or error.status >= 500
