"""Other servers' control routes that we lack. Trainers would retry a 404, or pass over it."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.endpoint import Endpoint
from tidegate.runtime.errors import ApiError

_MERGE = "merge the adapter into the weights"
_SEND_WHOLE = "send whole tensors, or a checkpoint's folder"
_ADVICE = {
    "/v1/load_lora_adapter": _MERGE,
    "/load_lora_adapter": _MERGE,
    "/skyrl/v1/load_lora_adapter": _MERGE,
    "/fetch_weights": _SEND_WHOLE,
    "/pull_weights": _SEND_WHOLE,
    "/update_weights_from_tensor": "use /update_weights_from_distributed, or a checkpoint's folder",
    "/weight_checker": "the workers compare their weights themselves",
    "/collective_rpc": "this server runs no method of a caller's choice",
}


def unsupported_routes() -> list[Endpoint]:
    return [Endpoint("POST", path, partial(_refuse, path)) for path in _ADVICE]


async def _refuse(path: str, request: Request) -> Response:
    raise ApiError(400, f"{path} is not supported; {_ADVICE[path]}", code="unsupported_route")
