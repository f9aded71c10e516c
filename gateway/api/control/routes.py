"""Every control route. Each family of trainers has a table of its own."""

from gateway.api.control.fields import refusing_other_fields
from gateway.api.control.prime_rl_routes import prime_rl_routes
from gateway.api.control.service import ControlService
from gateway.api.control.sglang_routes import sglang_routes
from gateway.api.control.skyrl_routes import skyrl_routes
from gateway.api.control.sleep_routes import sleep_routes
from gateway.api.control.tidegate_routes import tidegate_routes
from gateway.api.control.unsupported_routes import unsupported_routes
from gateway.api.control.vllm_routes import vllm_routes
from gateway.api.endpoint import Endpoint
from gateway.settings import GatewaySettings

_TABLES = (
    vllm_routes,
    sglang_routes,
    prime_rl_routes,
    skyrl_routes,
    tidegate_routes,
    sleep_routes,
)


def control_routes(control: ControlService, settings: GatewaySettings) -> list[Endpoint]:
    routes = [route for table in _TABLES for route in table(control, settings)]
    checked = [refusing_other_fields(route, settings) for route in routes]
    return [*checked, *unsupported_routes()]
