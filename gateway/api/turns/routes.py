"""What an episode's base URL leads to. Its id is the only key that an agent needs."""

import re
from collections.abc import Awaitable, Iterable
from functools import partial

from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.state import Gateway
from gateway.api.stored.episode_records import tag_of
from gateway.api.turns.call import EpisodeCall
from gateway.callers import Access
from tidegate.protocol.commands import Caller
from tidegate.runtime.errors import ApiError

# Anthropic's clients add a /v1 of their own to a base URL.
_PATH = re.compile(r"/episodes/([^/]+)(?:/v1/?)?(/v1(?:/.*)?)", re.DOTALL)
_GENERATING = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
_BESIDE = (
    *("/v1/models", "/v1/models/{id:path}", "/v1/responses/{id:path}"),
    *("/v1/messages/count_tokens", "/v1/responses/input_tokens"),
)
# Episodes take one share of the fleet together, and those of one task share its cached prompt.
_CALLER = Caller("(episodes)")
_CACHE = "episodes".ljust(32, ".")  # as long as any other caller's


def take_episode(scope: Scope) -> None:
    """From here on, the id is in no path that a log, a trace or a metric could show."""
    if match := _PATH.fullmatch(scope["path"]):
        scope["state"]["episode_id"], scope["path"] = match.groups()


def episodes_access(gateway: Gateway, scope: Scope) -> Awaitable[Access] | None:
    """None outside an episode. Like any key, its id is checked before a body is read."""
    id = scope["state"].get("episode_id")
    return None if id is None else _access(gateway, id, scope["state"]["route"])


async def _access(gateway: Gateway, id: str, route: str) -> Access:
    if route not in (*_GENERATING, *_BESIDE):
        message = (
            f"an episode's URL has only {', '.join(_GENERATING)}, their counts, and /v1/models"
        )
        raise ApiError(404, message)
    await gateway.episodes.check(id)
    return Access(_CALLER, _CACHE, owner=tag_of(id))


def open_to_episodes(gateway: Gateway, routes: Iterable[Route]) -> None:
    """For the routes that generate nothing. The others open the episode themselves."""
    for route in routes:
        if route.path in _BESIDE:
            route.app = partial(_answer, gateway, route.app)


async def _answer(
    gateway: Gateway, app: ASGIApp, scope: Scope, receive: Receive, send: Send
) -> None:
    if "episode_id" in scope["state"]:
        call = await EpisodeCall.open(gateway, scope)
        await call.parse(partial(app, scope, receive, send))
    else:
        await app(scope, receive, send)
