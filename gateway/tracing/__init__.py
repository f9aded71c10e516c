"""OpenTelemetry traces. The SDK is imported only if they are turned on."""

import os
from typing import TYPE_CHECKING

from gateway.settings import GatewaySettings

if TYPE_CHECKING:
    from gateway.tracing.spans import Tracing

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def start_tracing(settings: GatewaySettings) -> "Tracing | None":
    if not _is_wanted(settings):
        return None
    from gateway.tracing.spans import Tracing, open_provider

    return Tracing(open_provider(settings))


def check_tracing(settings: GatewaySettings) -> None:
    """Raises Fatal if `start_tracing` would."""
    if _is_wanted(settings):
        from gateway.tracing.spans import open_provider

        open_provider(settings).shutdown()


def _is_wanted(settings: GatewaySettings) -> bool:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    if settings.otlp_traces_endpoint:
        return True
    if exporters := os.environ.get("OTEL_TRACES_EXPORTER"):
        return "otlp" in exporters.lower()
    return any(map(os.environ.get, _ENDPOINT_VARIABLES))
