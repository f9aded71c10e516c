"""TRANSITION"""

from typing import Any

from gateway.api.control.routes import control_routes
from gateway.api.control.service import ControlService


def save_route(workers: Any, settings: Any) -> Any:
    routes = control_routes(ControlService(workers, None, 0), settings)  # type: ignore[arg-type]
    return next(route for route in routes if route.path == "/save_weights")
