"""What a fleet's status means for a run: go on, wait, push again, or stop."""

import contextlib
import logging
import math
import re
import threading
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

from tidegate.trainer.control import ControlClient, FleetError

log = logging.getLogger("tidegate.trainer")

POLL_SECONDS = 0.5

_WEIGHTS_LOST = "stale_weights"
_BOOT_VERSION = re.compile("default|boot-[0-9a-f]{8}")
_STATUS_SECONDS = 10
_REMINDER_SECONDS = 30

Status = dict[str, Any]


def is_of_run(version: str, run_name: str) -> bool:
    return version.startswith(f"{run_name}-step-")


def raise_unless_a_push_helps(error: FleetError, obstacle: str | None = None) -> None:
    """A run pushes its weights again if the fleet has lost them, and there is no `obstacle`."""
    if error.code != _WEIGHTS_LOST:
        raise error
    if obstacle:
        raise FleetError(f"{error}, and {obstacle}; resume from a checkpoint") from None
    log.warning("Pushing again, because %s", error)


class Watch:
    """It waits for `timeout` seconds for a fleet that is out of use. Threads may share it."""

    def __init__(self, control: ControlClient, run_name: str, timeout: float) -> None:
        self.version: str | None = None  # of the run's last push
        self.adapter: str | None = None  # the name under which it pushes only an adapter
        self.base_version: str | None = None  # of the weights beneath that adapter
        self.has_sampled = False
        self._control = control
        self._run_name = run_name
        self._timeout = timeout
        self._lock = threading.Lock()
        self._waiting_since: float | None = None
        self._waited_at = -math.inf
        self._last_warning = ("", -math.inf)
        self._last_look = (-math.inf, False)

    def can_sample(self) -> bool:
        """Raises a FleetError if waiting would not help."""
        with self._lock:
            looked_at, could_sample = self._last_look
            if time.monotonic() - looked_at >= POLL_SECONDS:  # each open request asks
                could_sample = self._look(self._why_not_sample)
                self._last_look = (time.monotonic(), could_sample)
            return could_sample

    def wait_until_pushable(self) -> None:
        self._wait_until_gone(_why_not_push)

    def wait_until_weights_are_held(self) -> None:
        self._wait_until_gone(lambda status: _why_not_push(status) or _why_not_held(status))

    def _wait_until_gone(self, obstacle_in: Callable[[Status], str | None]) -> None:
        with self._lock:
            while not self._look(obstacle_in):
                time.sleep(POLL_SECONDS)

    def check_owner(self) -> None:
        """Raises if somebody else has updated the fleet since the run's last push."""
        self._check_owner(self._control.get("/status" if self.adapter else "/weight_info"))

    def _has_lost_the_last_push(self, status: Status) -> bool:
        if not self.adapter:
            version: str = status["weight_version"]
            return version != self.version or status["reason"] == "stale_weights"
        own = self._own_adapter(status)
        return not own or own["weight_version"] != self.version or bool(own["error"])

    def _own_adapter(self, status: Status) -> Status | None:
        return next((each for each in status["adapters"] if each["name"] == self.adapter), None)

    def _why_not_sample(self, status: Status) -> str | None:
        if self._has_lost_the_last_push(status):
            raise FleetError(f"the fleet has lost {self.version!r}", code=_WEIGHTS_LOST)
        if status["pause"]:
            return _describe_pause(status)
        return status["reason"] and f"the fleet is not ready: {status['reason']}"

    def _look(self, obstacle_in: Callable[[Status], str | None]) -> bool:
        try:
            status = self._control.get_once("/status", _STATUS_SECONDS)
        except FleetError as error:
            if error.status and error.status < 500:
                raise
            self._wait_for(f"the gateway is out of reach: {error}")
            return False
        self._check_owner(status)
        obstacle = obstacle_in(status)
        # A pause in the middle of a run may last for any time. One that a run finds at its start
        # may be that of a trainer that has died.
        if not obstacle or (status["pause"] and self.has_sampled):
            self._waiting_since = None
        if obstacle:
            self._wait_for(obstacle)
        return not obstacle

    def _check_owner(self, status: Status) -> None:
        """A run's first push replaces anything. A fleet on its boot weights has started afresh."""
        version = status["weight_version"]
        if not self.version:
            return
        if not self.adapter:
            if not _BOOT_VERSION.fullmatch(version) and not is_of_run(version, self._run_name):
                advice = "give each run a fleet of its own, or train adapters"
                raise self._replaced(f"weights {self.version!r}", version, advice)
            return
        if version != self.base_version:
            advice = "runs can share a fleet only while all of them train adapters"
            raise self._replaced(f"base model {self.base_version!r}", version, advice)
        own = self._own_adapter(status)
        if own and not is_of_run(own["weight_version"], self._run_name):
            advice = f"nobody else may load an adapter as {self.adapter!r}"
            raise self._replaced(f"adapter {self.version!r}", own["weight_version"], advice)

    def _replaced(self, ours: str, theirs: str, advice: str) -> FleetError:
        message = f"another update replaced this run's {ours} with {theirs!r}"
        message += f"{self._sender_of(theirs)}; {advice}"
        return FleetError(message, 409, "wrong_weight_version")

    def _sender_of(self, version: str) -> str:
        with contextlib.suppress(FleetError):
            for update in self._control.get_once("/weight_history", _STATUS_SECONDS)["updates"]:
                if update["weight_version"] == version and update.get("sent_by"):
                    return f", sent by {update['sent_by']}"
        return ""

    def _wait_for(self, obstacle: str) -> None:
        now = time.monotonic()
        # Nobody looks while replies come, so after a long gap this is another outage.
        if self._waiting_since is None or now - self._waited_at > 2 * _STATUS_SECONDS:
            self._waiting_since = now
        self._waited_at = now
        if now - self._waiting_since > self._timeout:
            self._waiting_since = None
            raise FleetError(f"gave up after {self._timeout:g} s (vllm_server_timeout): {obstacle}")
        last_obstacle, warned_at = self._last_warning
        if obstacle != last_obstacle or now - warned_at > _REMINDER_SECONDS:
            log.warning("Waiting, because %s", obstacle)
            self._last_warning = (obstacle, now)


def _why_not_push(status: Status) -> str | None:
    if not status["workers"] or status["reason"] in ("starting", "no_workers"):
        return "the fleet has no workers"
    weights_are_asleep = status["sleep"] and status["sleep"].get("level")
    return _describe_pause(status) if weights_are_asleep else None


def _why_not_held(status: Status) -> str | None:
    if any(worker["state"] == "serving" for worker in status["workers"]):
        return None
    return f"no worker holds the fleet's weights, {status['weight_version']!r}"


def _describe_pause(status: Status) -> str:
    if status["sleep"]:
        return "the fleet is asleep; POST /wake_up wakes it"
    described = f"the fleet is in a {status['pause']!r} pause"
    if status.get("paused_by"):
        described += f", asked for by {status['paused_by']}"
    if status.get("paused_at"):
        described += f" at {datetime.fromtimestamp(status['paused_at']):%Y-%m-%d %H:%M:%S}"
    return f"{described}; `tidegate resume` ends it"
