"""The handler of every inference route: one request, from its body to its last byte."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Iterable
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from starlette.types import Message, Receive, Scope, Send

from gateway.api.accounting import account, log_fields
from gateway.api.dialect import CLIENT_LEFT, Dialect, Lookup, ParsedBody, Reply, ReplyContext
from gateway.api.dialects import DIALECTS
from gateway.api.endpoint import Endpoint
from gateway.api.splits.attempts import Attempts, chosen_side
from gateway.api.state import Gateway
from gateway.api.streaming import EventStream, ThreadedEventStream
from gateway.api.turns.call import EpisodeCall
from gateway.api.turns.replies import HeldReply, Store
from gateway.api.validation.bodies import bad
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.fields import LONGEST_VERSION
from gateway.api.whole_reply import INLINE_SCORES, send_whole
from gateway.dispatch.request import LiveRequest
from gateway.dispatch.workers import Workers
from gateway.text.codec import ServedModel
from gateway.valid_request import ValidRequest
from tidegate.runtime.connection import connection_of
from tidegate.runtime.errors import ApiError

log = logging.getLogger("tidegate.request")

_MOST_LOGGED_NAMES = 1000

_WEIGHT_VERSION = "x-tidegate-weight-version"
_RAW_WEIGHT_VERSION = _WEIGHT_VERSION.encode()
_IGNORED_FIELDS = b"x-tidegate-ignored-fields"
# A proxy may refuse a reply whose head is over 4 KiB.
_MOST_NAMES_IN_HEADER = 16
_LONGEST_NAME = 100


def inference_routes(gateway: Gateway) -> list[Endpoint]:
    return [
        Endpoint("POST", dialect.path, _Inference(gateway, dialect), body=dialect.body)
        for dialect in DIALECTS
    ]


class _Admitted(NamedTuple):
    parsed: ParsedBody
    valid: ValidRequest  # as its caller's key and headers have changed it
    model: ServedModel
    workers: Workers
    reply: Reply
    store: Store | None
    episode: EpisodeCall | None


class _Inference:
    def __init__(self, gateway: Gateway, dialect: Dialect) -> None:
        self._gateway = gateway
        self._dialect = dialect
        self._ignored_names: set[str] = set()
        # The routes outside /v1 are for trainers, who go on from an aborted choice's output.
        self._pause_as_error = gateway.settings.pause_as_error and dialect.path.startswith("/v1/")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway = self._gateway
        if gateway.splits.table.live:
            attempts = Attempts(scope, gateway.fleets, gateway.splits.metrics)
            await attempts.run(partial(self._attempt, scope, attempts), send)
        else:
            await self._attempt(scope, None, send)

    async def _attempt(self, scope: Scope, attempts: Attempts | None, send: Send) -> None:
        gateway = self._gateway
        ids = [scope["state"]["request_id"], self._dialect.id_prefix + os.urandom(16).hex()]
        request = LiveRequest(ids, pause_as_error=self._pause_as_error)
        request.fleet = gateway.likely_fleet(scope)
        output = request.output
        gateway.requests.add(request)
        if attempts:
            attempts.begin(request)

        def on_client_left() -> None:
            if output.open or not output.choices:  # an aborted one may still be being parsed
                output.fail(ApiError(CLIENT_LEFT, "the client left"))

        connection = connection_of(scope)
        connection.on_close = on_client_left
        if connection.closed:
            on_client_left()
        status = 500
        long_reply = None
        refusal: dict[str, str | None] = {}
        try:
            long_reply = await self._answer(request, await self._admit(request, scope), scope, send)
            status = output.error.status if output.error else 200
        except ApiError as error:
            status = error.status
            refusal = log_fields(error)
            if status != CLIENT_LEFT:
                raise
        finally:
            if connection.on_close is on_client_left:  # else its next request has begun
                connection.on_close = None
            request.close()
            if not long_reply:
                gateway.requests.discard(request)
            failure = refusal or (log_fields(output.error) if output.error else {})
            goes_on = attempts and attempts.end(request, status, failure.get("code"))
            if not goes_on:
                account(gateway, request, scope, status, failure)
        # A slow reader's time is not counted as the request's, but a drain must wait for it.
        if long_reply:
            try:
                await long_reply
            finally:
                gateway.requests.discard(request)

    async def _admit(self, request: LiveRequest, scope: Scope) -> _Admitted:
        """Parse the body, and refuse what can't be served. No worker has heard of it yet."""
        gateway = self._gateway
        if gateway.closing:
            raise ApiError(503, "this gateway is shutting down", code="draining")
        access = scope["state"]["access"]
        episode = None
        if "episode_id" in scope["state"]:
            episode = await EpisodeCall.open(gateway, scope, request)
        parsed, model = await self._read_body(request, scope, episode)
        workers = gateway.fleets[parsed.request.fleet].workers
        self._log_ignored(parsed.ignored_fields)
        if parsed.reply_id:
            request.ids[-1] = parsed.reply_id
        reply = parsed.make_reply(self._reply_context(request, parsed.request, model, scope))
        valid = _with_version_of_header(access.apply_to(parsed.request), scope["headers"])
        await _check_workers(valid, model, workers)
        store = None
        if parsed.storing:
            if parsed.storing.is_demanded:
                await gateway.stored.check(parsed.storing, valid.fleet)
            store = partial(gateway.stored.keep, parsed.storing, access, reply)
        return _Admitted(parsed, valid, model, workers, reply, store, episode)

    async def _answer(
        self, request: LiveRequest, admitted: _Admitted, scope: Scope, send: Send
    ) -> Awaitable[None] | None:
        """Returns the sending of a long unstreamed reply, which goes at its client's pace."""
        gateway = self._gateway
        parsed, valid, model, workers, reply, store, episode = admitted
        if parsed.ignored_fields:
            send = _naming_ignored_fields(send, parsed.ignored_fields)
        if episode:
            episode.begin(request, valid, model, workers)
            held = HeldReply(episode, request, reply, store, scope, send)
            if parsed.stream:
                await held.send_stream(gateway.settings.keepalive_interval)
                return None
            return await held.send_whole()
        if not parsed.stream:
            request.begin(valid, model, workers, show=None)
            await request.until_ended()
            if store:
                await store(request.output.choices)
            return await send_whole(request.output, reply, scope, send)
        clock = gateway.stream_clock
        if valid.prompt_scores < INLINE_SCORES and not valid.expert_form:
            stream = EventStream(reply, scope, clock)
        else:
            stream = ThreadedEventStream(reply, scope, clock, request.output)
        request.begin(valid, model, workers, show=stream.show)
        await _send_stream(request, reply, stream, store, scope, send)
        return None

    def _reply_context(
        self, request: LiveRequest, valid: ValidRequest, model: ServedModel, scope: Scope
    ) -> ReplyContext:
        model_name = valid.adapter or model.card.name
        chosen = chosen_side(scope)
        if chosen and len(self._gateway.catalogs.directory.owners_of(model_name)) > 1:
            model_name = chosen.side  # an alias, which alone says who answered
        return ReplyContext(
            id=request.ids[-1],
            request=valid,
            model_name=model_name,
            codec=model.codec,
            is_split=chosen is not None,
        )

    async def _read_body(
        self, request: LiveRequest, scope: Scope, episode: EpisodeCall | None
    ) -> tuple[ParsedBody, ServedModel]:
        # The body is taken out of the scope, so that it isn't kept for as long as the stream lasts.
        parse = partial(self._parse, request, scope["state"].pop("body"), scope)
        if not episode:
            return await self._gateway.with_catalog(scope, parse)
        parsed, model = await episode.parse(partial(self._gateway.with_catalog, scope, parse))
        return parsed._replace(request=episode.within_budget(parsed.request)), model

    async def _parse(
        self, request: LiveRequest, body: bytes, scope: Scope, catalog: Catalog
    ) -> tuple[ParsedBody, ServedModel]:
        gateway = self._gateway
        access = scope["state"]["access"]
        parsing = gateway.offload.start(self._dialect.parse, body, catalog, access.caller)
        if not parsing.done():
            await request.unless_failed(parsing)
        parsed = parsing.result()
        if isinstance(parsed, Lookup):
            looking_up = asyncio.create_task(gateway.stored.look_up(parsed, catalog, access))
            await request.unless_failed(looking_up)
            parsed = looking_up.result()
        if await gateway.catalogs.has_missed_an_adapter(parsed.request, catalog):
            return await self._parse(request, body, scope, gateway.catalog_for(scope))
        return parsed, catalog.models[parsed.request.fleet]

    def _log_ignored(self, names: list[str]) -> None:
        for name in names:
            if name not in self._ignored_names and len(self._ignored_names) < _MOST_LOGGED_NAMES:
                self._ignored_names.add(name)
                log.warning("ignoring an unknown field", extra={"fields": {"field": name}})


async def _check_workers(valid: ValidRequest, model: ServedModel, workers: Workers) -> None:
    """For the features that a request needs, and the version that it demands."""
    if needed := valid.needed_features:
        feature = workers.missing_feature(needed, model.card)
        if feature:
            problem = "not supported by the vllm engine, or by workers of an older release"
            raise bad(feature, problem, "unsupported_parameter")
    if valid.weight_version and valid.weight_version != workers.version_of(valid.adapter):
        await workers.refresh()  # its commit may have just returned on another gateway


async def _send_stream(
    request: LiveRequest,
    reply: Reply,
    stream: EventStream,
    store: Store | None,
    scope: Scope,
    send: Send,
) -> None:
    # The head waits for a worker's answer, so that a refusal gets a real status.
    await request.until_accepted()
    try:
        await stream.open(send)
        await request.until_ended(before_last_output=stream.gather_the_rest)
        if store:
            await store(request.output.choices)
    except ApiError as error:
        if error.status == CLIENT_LEFT:
            raise
        request.output.fail(error)
    finally:
        await stream.close()
    connection_of(scope).cork()
    last_events = reply.last_events(request.output.choices, request.output.error)
    await send({"type": "http.response.body", "body": last_events})


def _naming_ignored_fields(send: Send, paths: list[str]) -> Send:
    """A `send` that adds their header to the reply. Each path is percent-encoded."""
    names = [
        quote(path, safe="[]")[:_LONGEST_NAME] or '""' for path in paths[:_MOST_NAMES_IN_HEADER]
    ]
    if len(paths) > _MOST_NAMES_IN_HEADER:
        names.append("(more)")
    header = (_IGNORED_FIELDS, ", ".join(names).encode())

    async def send_with_header(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message["headers"], header]}
        await send(message)

    return send_with_header


def _with_version_of_header(
    request: ValidRequest, headers: Iterable[tuple[bytes, bytes]]
) -> ValidRequest:
    """Some clients, such as lm-eval, can add a header but no field."""
    for name, value in headers:
        if name != _RAW_WEIGHT_VERSION:
            continue
        try:
            version = value.decode()
        except UnicodeDecodeError:
            raise bad(_WEIGHT_VERSION, "the header is not UTF-8") from None
        if not 0 < len(version) <= LONGEST_VERSION:
            raise bad(_WEIGHT_VERSION, f"the header must have 1 to {LONGEST_VERSION} characters")
        if request.weight_version not in (None, version):
            raise bad(_WEIGHT_VERSION, "the request also demands another version")
        request = request._replace(weight_version=version)
    return request
