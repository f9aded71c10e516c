"""Whether vLLM can generate, judged by tokens: its /health answers 200 with a broken engine."""

import logging
import time
from collections.abc import Callable
from typing import Any

from anyio import CancelScope

from engine_worker.backends.vllm.upstream import Upstream, UpstreamError, generate_in_background

log = logging.getLogger("tidegate.vllm")

# Not at temperature 0, which a vLLM with --return-sampling-mask refuses.
_PROBE = {"token_ids": [0], "sampling_params": {"max_tokens": 1, "top_k": 1}, "stream": True}


class Health:
    def __init__(self, upstream: Upstream, timeout: float) -> None:
        self.fault: str | None = "vLLM has not been checked yet"
        self.probe_failed = False  # then only a probe that succeeds clears the fault
        self._upstream = upstream
        self._timeout = timeout
        self._heard_at = time.monotonic()
        self._probe: CancelScope | None = None

    @property
    def silent_for(self) -> float:
        return time.monotonic() - self._heard_at

    @property
    def stuck(self) -> bool:
        return self.silent_for > self._timeout

    def heard(self) -> None:
        if not self.probe_failed:
            self._heard_at = time.monotonic()

    def recovered(self) -> None:
        if self.fault:
            log.info("vLLM is healthy")
        self.fault = None
        self.probe_failed = False
        self.heard()

    def failed(self, cause: str) -> None:
        if cause != self.fault:
            log.warning("vLLM is unhealthy", extra={"fields": {"cause": cause}})
        self.fault = cause
        self.probe_failed = False
        self.cancel_probe()

    def probe(self, on_result: Callable[[UpstreamError | None], None]) -> None:
        """Ask for one token, unless that is under way. It may queue, so it has no time limit."""
        if self._probe:
            return
        tokens: list[int] = []

        def on_event(event: dict[str, Any]) -> None:
            for choice in event["choices"]:
                tokens.extend(choice["token_ids"] or ())

        def on_end(error: UpstreamError | None) -> None:
            self._probe = None
            if not error and not tokens:
                error = UpstreamError("vLLM gave a probe no token", 500)
            on_result(error)

        self._probe = generate_in_background(self._upstream, _PROBE, on_event, on_end)

    def cancel_probe(self) -> None:
        if self._probe:
            self._probe.cancel()
            self._probe = None
