"""Whether vLLM can generate, judged by tokens alone: its /health answers 200 with a broken engine."""

import logging
import time
from collections.abc import Callable
from typing import Any

from engine_worker.backends.vllm.translation import PROBE
from engine_worker.backends.vllm.upstream import BackgroundCall, Upstream, UpstreamError

log = logging.getLogger("tidegate.vllm")


class Health:
    def __init__(self, upstream: Upstream, timeout: float) -> None:
        self.fault: str | None = "vLLM has not been checked yet"
        self.probe_failed = False  # then no other answer clears the fault
        self._upstream, self._timeout = upstream, timeout
        self._good_at = time.monotonic()
        self._probe: BackgroundCall | None = None

    @property
    def silent_for(self) -> float:
        return time.monotonic() - self._good_at

    @property
    def stuck(self) -> bool:
        return self.silent_for > self._timeout

    def heard(self) -> None:
        if not self.probe_failed:
            self._good_at = time.monotonic()

    def recovered(self) -> None:
        if self.fault:
            log.info("vLLM is able")
        self.fault, self.probe_failed = None, False
        self.heard()

    def failed(self, cause: str) -> None:
        if cause != self.fault:
            log.warning("vLLM is unable", extra={"fields": {"cause": cause}})
        self.fault = cause
        self.cancel_probe()

    def probe(self, on_result: Callable[[UpstreamError | None], None]) -> None:
        """Ask for one token, unless that is under way. It may queue, so only `stuck` limits its time."""
        tokens: list[int] = []

        def on_event(event: dict[str, Any]) -> None:
            for choice in event["choices"]:
                tokens.extend(choice["token_ids"] or ())

        def on_end(error: UpstreamError | None) -> None:
            self._probe = None
            on_result(
                error or (None if tokens else UpstreamError("vLLM gave a probe no token", 500))
            )

        self._probe = self._probe or BackgroundCall(self._upstream, PROBE, on_event, on_end)

    def cancel_probe(self) -> None:
        if self._probe:
            self._probe.cancel()
            self._probe = None
