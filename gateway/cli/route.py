"""The command that makes, shows and deletes routes."""

import math
from dataclasses import dataclass
from urllib.parse import quote

from gateway.cli.calls import ClientSettings, call_gateway
from gateway.cli.display import routes_table, table_console
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.settings import setting, switch


@dataclass(frozen=True, kw_only=True)
class RouteSettings(ClientSettings):
    delete: bool = setting(False, "delete the route", switch)


def route(words: list[str], settings: RouteSettings) -> None:
    """`words` are the route's name and then its sides. Without sides, it is only shown."""
    if settings.delete and len(words) != 1:
        raise Fatal("--delete takes a route's name, and nothing else")
    if not words:
        routes = call_gateway(settings, "GET", "/routes")["routes"]
        table_console().print(routes_table(routes) if routes else "there are no routes")
        return
    name, *sides = words
    if "=" in name and (not sides or name.rpartition("=")[2].isdigit()):
        raise Fatal("the route's name comes first, as in `tidegate route chat old=95 new=5`")
    path = f"/routes/{quote(name, safe='')}"
    if settings.delete:
        call_gateway(settings, "DELETE", path)
        print(f"deleted {name}")
        return
    body = {"models": _weights(sides)} if sides else None
    reply = call_gateway(settings, "PUT" if sides else "GET", path, body)
    table_console().print(routes_table([reply]))


def _weights(sides: list[str]) -> dict[str, float]:
    if len(sides) == 1 and "=" not in sides[0]:
        return {sides[0]: 100}
    weights = {}
    for side in sides:
        model, _, text = side.rpartition("=")
        try:
            weight = float(text.removesuffix("%"))
        except ValueError:
            weight = math.nan
        if not model or not math.isfinite(weight):
            raise Fatal(f"expected MODEL=WEIGHT, such as old=95, not {side!r}")
        if model in weights:
            raise Fatal(f"{model!r} is given twice")
        weights[model] = weight
    return weights
