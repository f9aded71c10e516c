"""The control route that SkyRL adds to vLLM's."""

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.control.fields import harmless
from gateway.api.control.service import ControlService
from gateway.api.endpoint import Endpoint
from gateway.settings import GatewaySettings
from tidegate.runtime.errors import json_response


def skyrl_routes(control: ControlService, settings: GatewaySettings) -> list[Endpoint]:
    async def finish_session(request: Request) -> Response:
        """SkyRL's router pins a session to a worker. Ours follows prefixes, so holds nothing."""
        return json_response({"status": "ok"})

    return [Endpoint("POST", "/finish_session", finish_session, parameters=harmless("session_id"))]
