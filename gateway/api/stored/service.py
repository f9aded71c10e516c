"""What requests ask of stored responses, and the errors that they get."""

import asyncio
import itertools
import re
from collections.abc import AsyncIterator
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.dialect import Lookup, Reply, Storing
from gateway.api.dialects.responses_history import (
    PREVIOUS,
    Found,
    joined_contents,
    not_stored,
    stored_name,
    too_much_stored,
)
from gateway.api.dialects.responses_reply import ResponsesReply
from gateway.api.endpoint import ID_PARAMETER, Endpoint
from gateway.api.offload import Offload
from gateway.api.stored.storage import Full, open_storages
from gateway.api.stored.store import ResponseStore, StoredResponse
from gateway.api.validation.bodies import bad, unsupported
from gateway.api.validation.catalog import Catalog
from gateway.callers import Access
from gateway.metrics import GatewayMetrics
from gateway.settings import GatewaySettings
from gateway.text.choice import Choice
from readiness.store import REDIS_ERRORS
from tidegate.runtime.errors import ApiError, json_response

T = TypeVar("T")
Stores = list[ResponseStore]

_OUR_ID = re.compile("resp_[0-9a-f]{32}")


class StoredResponses:
    """Each is kept by the fleet that made it, and is looked for in all. Methods raise ApiError."""

    def __init__(self, settings: GatewaySettings, offload: Offload, metrics: GatewayMetrics):
        self._settings = settings
        self.storages = open_storages(settings)
        self._stores = {fleet: ResponseStore(storage) for fleet, storage in self.storages.items()}
        self._offload = offload
        self._outcomes = metrics.stored_responses

    async def keep_tidy(self) -> None:
        if not self._settings.no_store:
            await asyncio.gather(*(storage.keep_tidy() for storage in self.storages.values()))

    # For a request that generates

    async def look_up(self, lookup: Lookup[T], catalog: Catalog, access: Access) -> T:
        """Fetch what a body refers to, and finish parsing it."""
        stores = self._stores_from(catalog.likely_fleet(lookup.body))
        try:
            previous = await self._previous(stores, lookup.previous, access.owner)
            outputs = await self._outputs_of(stores, lookup.referenced, access.owner)
        except REDIS_ERRORS as error:
            raise self._unavailable(error) from None
        earlier = joined_contents(previous.conversation, previous.output)
        fields = previous.other_fields if lookup.needs_model else b""
        joined = Found(earlier, outputs, fields).before(lookup.body)
        if len(joined) > self._settings.max_body_size:
            raise too_much_stored(self._settings.max_body_size)
        return await self._offload.start(lookup.job, joined, catalog, access.caller)

    async def check(self, storing: Storing, fleet: str) -> None:
        """Refuse a demand that can't be met, before any token is generated for it."""
        store = self._stores[fleet]
        try:
            store.check_fits(len(storing.conversation))
            if store.storage.client.failure:
                await store.storage.tidy()
        except (Full, *REDIS_ERRORS) as error:
            raise self._not_kept(error) from None

    async def keep(
        self, storing: Storing, access: Access, reply: Reply, choices: list[Choice]
    ) -> None:
        """Comes before the reply's end, so that its client can at once go on at any gateway."""
        assert isinstance(reply, ResponsesReply)
        store = self._stores[reply.context.request.fleet]
        if store.storage.client.is_stalled and not storing.is_demanded:
            reply.is_stored = False
            self._outcomes["unavailable"].inc()
            return
        response = StoredResponse(*reply.to_store(choices), storing.conversation)
        try:
            await store.put(access.owner, reply.name, response)
            if not _OUR_ID.fullmatch(reply.context.id):  # its caller may have used it before
                await self._delete_in_all(access.owner, reply.name, but=store)
            self._outcomes["stored"].inc()
        except (Full, *REDIS_ERRORS) as error:
            reply.is_stored = False
            refusal = self._not_kept(error)
            if storing.is_demanded:
                raise refusal from None

    async def _previous(self, stores: Stores, name: str | None, owner: str) -> StoredResponse:
        if not name:
            return StoredResponse(b"", b"", b"")
        response = await _find(stores, owner, name, whole=True)
        if not response:
            raise not_stored(PREVIOUS)
        return response

    async def _outputs_of(self, stores: Stores, params: dict[str, str], owner: str) -> bytes:
        outputs = []
        size = 0
        async for output in _use_outputs(stores, owner, list(params)):
            outputs.append(output)
            size += len(output)
            if size > self._settings.max_body_size:
                raise too_much_stored(self._settings.max_body_size)
        if len(outputs) < len(params):
            raise not_stored(list(params.values())[len(outputs)])
        return joined_contents(*outputs)

    # In whichever fleet

    def _stores_from(self, likely_fleet: str | None) -> Stores:
        """All of them, with that fleet's first."""
        fleets = sorted(self._stores, key=lambda fleet: fleet != likely_fleet)
        return [self._stores[fleet] for fleet in fleets]

    async def _delete_in_all(self, owner: str, name: str, but: ResponseStore | None = None) -> bool:
        others = [store for store in self._stores.values() if store is not but]
        return any([await store.delete(owner, name) for store in others])

    # GET and DELETE

    def route(self) -> Endpoint:
        path = "/v1/responses/{id:path}"  # a caller's own `request_id` may hold a slash
        return Endpoint("GET DELETE", path, self._answer, parameters=[ID_PARAMETER])

    async def _answer(self, request: Request) -> Response:
        id = request.path_params["id"]
        if id.endswith("/input_items"):
            raise ApiError(404, "input_items is not supported; keep the input that you send")
        if request.query_params.get("stream", "false").lower() != "false":
            raise unsupported("stream", "a stored response comes whole")
        if self._settings.no_store:
            raise not_stored("id", 404)
        answer = self._delete if request.method == "DELETE" else self._fetch
        try:
            return await answer(request.state.access.owner, id)
        except REDIS_ERRORS as error:
            raise self._unavailable(error) from None

    async def _fetch(self, owner: str, id: str) -> Response:
        response = await _find(self._stores_from(None), owner, stored_name(id), whole=False)
        if not response:
            raise not_stored("id", 404)
        body = b'%b,"output":[%b]}' % (response.other_fields.removesuffix(b"}"), response.output)
        return Response(body, media_type="application/json")

    async def _delete(self, owner: str, id: str) -> Response:
        if not await self._delete_in_all(owner, stored_name(id)):
            raise not_stored("id", 404)
        return json_response({"id": id, "object": "response.deleted", "deleted": True})

    # Errors

    def _not_kept(self, error: Exception) -> ApiError:
        self._outcomes["full" if isinstance(error, Full) else "unavailable"].inc()
        if isinstance(error, Full):
            return bad("store", f"{error} (--store-size); send store: false", "store_full")
        return self._unavailable(error)

    def _unavailable(self, error: Exception) -> ApiError:
        next(iter(self.storages.values())).warn_of(error)  # all are in one Redis
        message = "the Redis that stores responses is down or full; try again, or send the whole"
        message += " conversation with store: false"
        return ApiError(503, message, code="store_unavailable")


async def _find(stores: Stores, owner: str, name: str, *, whole: bool) -> StoredResponse | None:
    for store in stores:
        if response := await store.get(owner, name, whole=whole):
            return response
    return None


async def _use_outputs(stores: Stores, owner: str, names: list[str]) -> AsyncIterator[bytes]:
    """In order, up to one that no store has."""
    done = 0
    misses = 0  # how many stores lack the next one
    for store in itertools.cycle(stores):
        if done == len(names) or misses == len(stores):
            return
        async for output in store.use_outputs(owner, names[done:]):
            yield output
            done += 1
            misses = 0
        misses += 1
