"""The trainer's routes for episodes: to begin one, to read its trajectories, and to end it."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Iterator
from typing import Annotated

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.api.control.fields import ControlBody, Label, check_query, read_body
from gateway.api.control.service import ControlService
from gateway.api.control.statuses import as_api_error
from gateway.api.endpoint import ID_PARAMETER, Endpoint, query_parameter
from gateway.api.state import Gateway
from gateway.api.stored.episode_records import Terms, tag_of
from gateway.api.stored.episodes import no_such_episode
from gateway.api.stored.trajectories import episode_json, tree_of
from gateway.api.validation.bodies import AllowsFloat, Positive, bad
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.fields import Penalty, Seed, Share
from readiness.refusals import ControlError
from tidegate.runtime.connection import connection_of
from tidegate.runtime.errors import ApiError, json_response

_KEEP_RETRIED = query_parameter("keep_retried", type="boolean")
_READS_AT_ONCE = 2  # agents' calls wait behind these, on the one connection to Redis
_BATCH_SECONDS = 0.001
_HOST = re.compile(r"[\w.-]+(:\d+)?|\[[0-9a-fA-F:.]+\](:\d+)?", re.ASCII)
_PATH = re.compile(r"(/[\w.~%-]+)*/?", re.ASCII)


class FixedSampling(ControlBody):
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31), AllowsFloat] | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    seed: Seed | None = None
    max_tokens: Annotated[Positive, Field(lt=2**31)] | None = None


class NewEpisode(ControlBody):
    model: Label | None = None
    sampling: FixedSampling | None = None
    token_budget: Annotated[Positive, Field(lt=2**53)] | None = None
    time_limit: Annotated[float, Field(gt=0, le=1e9)] | None = None


class UnusedEpisodes(ControlBody):
    seconds: Annotated[float, Field(ge=0, le=1e9)]


def episode_routes(gateway: Gateway) -> list[Endpoint]:
    routes = _Routes(gateway)
    parameters = [ID_PARAMETER, _KEEP_RETRIED]
    return [
        Endpoint("POST", "/episodes", routes.create, body=NewEpisode),
        Endpoint("GET DELETE", "/episodes/{id}", routes.read_or_delete, parameters=parameters),
        Endpoint("POST", "/delete_unused_episodes", routes.delete_unused, body=UnusedEpisodes),
    ]


class _Routes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._aborts = {name: _SharedAborts(each.control) for name, each in gateway.fleets.items()}
        self._reading = asyncio.Semaphore(_READS_AT_ONCE)
        self._rendering = asyncio.Lock()

    async def create(self, request: Request) -> Response:
        gateway = self._gateway
        check_query(request, [])
        body = read_body(request, NewEpisode, gateway.settings)
        if gateway.settings.no_store:
            raise bad(None, "episodes need the store, which --no-store has turned off")

        async def fleet_of_model(catalog: Catalog) -> str:
            return catalog.find(body.model).fleet

        if body.model:
            fleet = await gateway.with_catalog(request.scope, fleet_of_model)
        else:
            fleet = gateway.fleet_of(request.scope).name
        model = gateway.fleets[fleet].workers.model
        if model and model.card.pooling:
            raise bad("model", f"{model.card.name!r} generates no text, so it can have no episode")
        sampling = body.sampling.model_dump(exclude_none=True) if body.sampling else {}
        terms = Terms(body.model, sampling, body.token_budget, body.time_limit)
        id = await gateway.episodes.create(fleet, terms)
        return json_response({"id": id, "base_url": f"{_public_url(request)}/episodes/{id}/v1"})

    async def read_or_delete(self, request: Request) -> Response:
        id = request.path_params["id"]
        fleet = self._gateway.episodes.fleet_of(id)
        if request.scope["state"].get("fleet", fleet) != fleet:
            raise no_such_episode()
        if request.method == "DELETE":
            check_query(request, [])
            return await self._delete(id, fleet)
        check_query(request, [_KEEP_RETRIED])
        keep_retried = request.query_params.get("keep_retried", "false").lower()
        if keep_retried not in ("true", "false"):
            raise bad("keep_retried", "expected true or false")
        return await self._read(id, keep_retried == "true")

    async def _read(self, id: str, keep_retried: bool) -> Response:
        async with self._reading:
            episode, calls = await self._gateway.episodes.read(id)
        head = {
            "id": id,
            "model": episode.terms.model,
            "output_tokens": episode.output_tokens,
            "reached_limit": episode.reached_limit,
        }
        tree = await asyncio.to_thread(tree_of, calls, keep_retried)
        return _PacedJson(self._in_batches(episode_json(head, tree)))

    async def _in_batches(self, pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
        """One batch for each turn of the event loop, however many are reading.

        A busy thread would delay the loop more, by taking the interpreter at each system call.
        """
        is_done = False
        while not is_done:
            async with self._rendering:
                batch, is_done = _next_batch(pieces)
                await asyncio.sleep(0)
            yield batch

    async def _delete(self, id: str, fleet: str) -> Response:
        """It aborts even if the episode has gone, so that a DELETE that failed can be repeated."""
        existed = await self._gateway.episodes.delete(id)
        await self._aborts[fleet].abort([tag_of(id)])
        if not existed:
            raise no_such_episode()
        return json_response({"id": id, "deleted": True})

    async def delete_unused(self, request: Request) -> Response:
        """For those of a trainer that has died, and taken their ids with it."""
        check_query(request, [])
        body = read_body(request, UnusedEpisodes, self._gateway.settings)
        fleet = self._gateway.fleet_of(request.scope).name
        tags = await self._gateway.episodes.delete_unused(fleet, body.seconds)
        await self._aborts[fleet].abort(tags)
        return json_response({"deleted": len(tags)})


class _SharedAborts:
    """Episodes that end together share a broadcast, and one goes out at a time.

    Hundreds at once would take all of the fleet's connections to Redis, and hold up its pauses.
    """

    def __init__(self, control: ControlService) -> None:
        self._control = control
        self._sending = asyncio.Lock()
        self._tags: list[str] = []
        self._next: asyncio.Task[None] | None = None

    async def abort(self, tags: list[str]) -> None:
        if not tags:  # which would mean all requests
            return
        self._tags += tags
        if not self._next:
            self._next = asyncio.create_task(self._send())
        try:
            await asyncio.shield(self._next)
        except ControlError as error:
            refusal = as_api_error(error)
            message = f"deleted, but calls may still run: {refusal.message}"
            raise ApiError(refusal.status, message, code=refusal.code) from None

    async def _send(self) -> None:
        async with self._sending:
            tags = self._tags
            self._tags = []
            self._next = None
            await self._control.abort(tags)


class _PacedJson(Response):
    """It is made as fast as its client reads, and no further once that has left."""

    def __init__(self, batches: AsyncIterator[bytes]) -> None:
        self._batches = batches

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async for batch in self._batches:
            if connection_of(scope).closed:
                return
            await send({"type": "http.response.body", "body": batch, "more_body": True})
        await send({"type": "http.response.body"})


def _next_batch(pieces: Iterator[bytes]) -> tuple[bytes, bool]:
    """And whether it is the last."""
    deadline = time.perf_counter() + _BATCH_SECONDS
    batch = []
    for piece in pieces:
        batch.append(piece)
        if time.perf_counter() > deadline:
            return b"".join(batch), False
    return b"".join(batch), True


def _public_url(request: Request) -> str:
    """As the caller wrote it, by what proxies say. A false header misleads only its sender."""
    first_hop = request.headers.get("forwarded", "").partition(",")[0]
    forwarded = {
        name.lower(): value for name, value in re.findall(r'(\w+)="?([^";]*)"?', first_hop)
    }

    def said(name: str) -> str:
        listed = forwarded.get(name) or request.headers.get(f"x-forwarded-{name}", "")
        return listed.partition(",")[0].strip()

    scheme = said("proto").lower()
    if scheme not in ("http", "https"):
        scheme = request.url.scheme
    host = said("host") if _HOST.fullmatch(said("host")) else request.url.netloc
    prefix = said("prefix").rstrip("/") if _PATH.fullmatch(said("prefix")) else ""
    if fleet := request.scope["state"].get("fleet"):
        prefix += f"/fleets/{fleet}"
    return f"{scheme}://{host}{prefix}"
