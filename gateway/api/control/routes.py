"""Every control route. Each family of trainers has a table of its own."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.control import (
    adapter_routes,
    prime_rl_routes,
    rollout_routes,
    sglang_routes,
    sleep_routes,
    tidegate_routes,
    vllm_routes,
)
from gateway.api.control.adapter_push import push_route
from gateway.api.control.calls import AsCall
from gateway.api.endpoint import Endpoint
from gateway.settings import GatewaySettings
from tidegate.runtime.errors import ApiError

_TABLES = (
    vllm_routes,
    sglang_routes,
    prime_rl_routes,
    tidegate_routes,
    sleep_routes,
    rollout_routes,
    adapter_routes,
)

_SEND_WHOLE = "send whole tensors, or a checkpoint's folder"
# Other servers' routes that we lack. Trainers would retry a 404, or pass over it.
_ADVICE = {
    "/load_lora_adapter_from_tensors": "use /load_lora_adapter with a folder, or TrainerClient",
    "/fetch_weights": _SEND_WHOLE,
    "/pull_weights": _SEND_WHOLE,
    "/update_weights_from_tensor": "use /update_weights_from_distributed, or a checkpoint's folder",
    "/weight_checker": "the workers compare their weights themselves",
    "/collective_rpc": "this server runs no method of a caller's choice",
}


def control_routes(as_call: AsCall, settings: GatewaySettings) -> list[Endpoint]:
    supported = [route.bind(as_call, settings) for table in _TABLES for route in table.routes]
    unsupported = [Endpoint("POST", path, partial(_refuse, path)) for path in _ADVICE]
    return [*supported, push_route(as_call), *unsupported]


async def _refuse(path: str, request: Request) -> Response:
    raise ApiError(400, f"{path} is not supported; {_ADVICE[path]}", code="unsupported_route")
