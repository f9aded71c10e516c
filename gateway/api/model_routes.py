"""Routes about the model that generate nothing: its card, and its tokenizer."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.dialect import CLIENT_LEFT, Lookup
from gateway.api.dialects.chat import ChatRequest
from gateway.api.dialects.messages import MessagesRequest, count_tokens
from gateway.api.dialects.responses import count_input_tokens
from gateway.api.dialects.responses_body import ResponsesRequest
from gateway.api.endpoint import ID_PARAMETER, Endpoint
from gateway.api.parsing_child import Job
from gateway.api.render import render
from gateway.api.state import Gateway
from gateway.api.validation.bodies import Body, bad, validate
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.chat_messages import ConversationFields, Messages, as_conversation
from gateway.api.validation.conversation import conversation_prompt
from gateway.api.validation.fields import TokenIds
from gateway.api.validation.tasks import check_takes_messages, describe_task
from gateway.api.validation.unknown_fields import check_unknown_fields
from gateway.api.validation.validator import blaming, or_default
from gateway.callers import Access
from tidegate.protocol.model import ModelCard
from tidegate.runtime.connection import connection_of
from tidegate.runtime.errors import ApiError, json_response


class TokenizeRequest(ConversationFields):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    return_token_strs: bool | None = None
    weight_version: str | None = None  # every version has the same tokenizer


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds


def model_routes(gateway: Gateway) -> list[Endpoint]:
    def describe(
        name: str, card: ModelCard | None, created: int = gateway.started_at
    ) -> dict[str, Any]:
        """There is no card until this gateway has linked to one of the model's workers."""
        context = card.max_model_len if card else None
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "tidegate",
            "max_model_len": context,
            **(describe_task(card) if card else {}),
            # Anthropic's clients ask the same route, and read these.
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": context,
        }

    def describe_adapters(
        fleet_name: str, catalog: Catalog, access: Access
    ) -> dict[str, dict[str, Any]]:
        """Their sources are only for those who could read them in /status."""
        shows_sources = gateway.keys.opens_control(access)
        parent = catalog.names_of(fleet_name).model
        card = catalog.models[fleet_name].card
        described = {}
        for adapter in gateway.fleets[fleet_name].view.intent.adapters:
            loaded_at = adapter.generation // 1000  # an epoch is a time in milliseconds
            described[adapter.name] = describe(adapter.name, card, loaded_at) | {
                "root": adapter.source if adapter.source and shows_sources else adapter.name,
                "parent": parent,
                "weight_version": adapter.version,
            }
        return described

    def describe_fleet(fleet: str, catalog: Catalog, access: Access) -> list[dict[str, Any]]:
        """The model comes before its adapters, since many clients take the first entry for it."""
        names = catalog.names_of(fleet)
        card = catalog.models[fleet].card if fleet in catalog.models else None
        described = [describe(name, card) for name in names.of_the_model]
        adapters = describe_adapters(fleet, catalog, access) if card else {}
        described += [adapters[name] for name in adapters if name in names.adapters.loaded]
        return [each | {"fleet": fleet} for each in described] if catalog.directory else described

    async def models(request: Request) -> Response:
        await gateway.catalogs.find_new_adapters(gateway.catalog_for(request.scope))
        catalog = gateway.catalog_for(request.scope)
        if name := catalog.fixed_name:  # an episode's agent learns of no model that it can't use
            return _listing([await describe_named(name, request.state.access, catalog)])
        described = []
        for fleet in _in_listed_order(catalog):
            described += describe_fleet(fleet, catalog, request.state.access)
        cards = {name: split.card(catalog) for name, split in catalog.splits.items()}
        splits = {name: describe(name, card) for name, card in cards.items() if card}
        # One that has a model's name takes that model's place.
        described = [*(splits.pop(each["id"], each) for each in described), *splits.values()]
        return _listing(described)

    async def describe_named(name: str, access: Access, catalog: Catalog) -> dict[str, Any]:
        if name in catalog.splits and (card := catalog.splits[name].card(catalog)):
            return describe(name, card)
        named = catalog.validator_for(name, any_task=True)
        if named.adapter:
            return describe_adapters(named.fleet, catalog, access)[named.adapter]
        return describe(name or named.card.name, named.card)

    async def model(request: Request) -> Response:
        describe_it = partial(describe_named, request.path_params["id"], request.state.access)
        return json_response(await gateway.with_catalog(request.scope, describe_it))

    async def tokenizer_info(request: Request) -> Response:
        """In vLLM's shape, which lm-eval reads."""
        if request.state.access.models is not None:
            _check_may_use_a_name(gateway.catalog_for(request.scope))
        served = gateway.fleet_of(request.scope).workers.served_model()
        info = {
            "eos_token": None,  # lm-eval looks for this key
            **served.files.special_tokens,
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": served.card.max_model_len,
            "chat_template": served.files.chat_templates.get("default"),
        }
        return json_response(info)

    return [
        Endpoint("GET", "/v1/models", models),
        Endpoint("GET", "/v1/models/{id:path}", model, parameters=[ID_PARAMETER]),
        Endpoint("GET", "/tokenizer_info", tokenizer_info),
        Endpoint("POST", "/tokenize", _offloaded(gateway, _tokenize), body=TokenizeRequest),
        Endpoint("POST", "/detokenize", _offloaded(gateway, _detokenize), body=DetokenizeRequest),
        Endpoint(
            "POST", "/v1/chat/completions/render", _offloaded(gateway, render), body=ChatRequest
        ),
        Endpoint(
            "POST",
            "/v1/messages/count_tokens",
            _offloaded(gateway, count_tokens),
            body=MessagesRequest,
        ),
        Endpoint(
            "POST",
            "/v1/responses/input_tokens",
            _offloaded(gateway, count_input_tokens),
            body=ResponsesRequest,
        ),
    ]


def _listing(described: list[dict[str, Any]]) -> Response:
    return json_response({"object": "list", "data": described, "has_more": False})


def _in_listed_order(catalog: Catalog) -> list[str]:
    """For a client that takes the first entry, fleets that can generate come first."""
    if not catalog.directory:
        return list(catalog.models)
    if not catalog.models:
        raise ApiError(503, "no worker has loaded a model yet", code="no_workers")
    names = catalog.directory.fleets
    return sorted(names, key=lambda it: (it not in catalog.models, not names[it].generates))


def _check_may_use_a_name(catalog: Catalog) -> None:
    """For a call about a fleet's tokenizer, which its adapters share."""
    if catalog.directory:
        message = "this gateway follows several fleets; put /fleets/<name> before the path"
        raise ApiError(400, message, code="fleet_required")
    [names] = map(catalog.names_of, catalog.models)
    if not names.model and not names.adapters.loaded:
        raise ApiError(404, "this key may use no model of this fleet", code="model_not_found")


def _offloaded(
    gateway: Gateway, job: Job[bytes | Lookup[bytes]]
) -> Callable[[Request], Awaitable[Response]]:
    async def run(body: bytes, access: Access, catalog: Catalog) -> bytes:
        result = await gateway.offload.start(job, body, catalog, access.caller)
        if isinstance(result, Lookup):
            return await gateway.stored.look_up(result, catalog, access)
        return result

    async def answer(request: Request) -> Response:
        run_on = partial(run, request.state.body, request.state.access)
        work = asyncio.create_task(gateway.with_catalog(request.scope, run_on))
        connection = connection_of(request.scope)
        connection.on_close = work.cancel
        if connection.closed:
            work.cancel()
        await asyncio.wait([work])
        connection.on_close = None
        if work.cancelled():
            return Response(status_code=CLIENT_LEFT)
        return Response(work.result(), media_type="application/json")

    return answer


def _tokenize(body: bytes, catalog: Catalog) -> bytes:
    as_sent = catalog.load(body)
    fields = validate(TokenizeRequest, as_sent)
    validator = catalog.validator_for(fields.model, body=fields, any_task=True)
    check_unknown_fields(fields)
    if (fields.prompt is None) == (fields.messages is None):
        raise bad("prompt", "give either prompt or messages")
    codec = validator.codec
    context = validator.card.max_model_len
    limit = validator.counting_limit
    if fields.messages:
        check_takes_messages(validator.model)
        conversation = as_conversation(fields.messages, fields, as_sent.get("tools"), validator)
        tokens = conversation_prompt(conversation, validator, limit)
    else:
        special = or_default(fields.add_special_tokens, True)
        with blaming("prompt"):
            tokens = codec.encode(fields.prompt or "", add_special_tokens=special, limit=limit)
    pieces = [codec.token_piece(token) for token in tokens] if fields.return_token_strs else None
    reply = {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": pieces}
    return orjson.dumps(reply)


def _detokenize(body: bytes, catalog: Catalog) -> bytes:
    fields = validate(DetokenizeRequest, catalog.load(body))
    validator = catalog.validator_for(fields.model, body=fields, any_task=True)
    check_unknown_fields(fields)
    validator.check_in_vocabulary("tokens", fields.tokens)
    text = validator.codec.decode(fields.tokens, skip_special_tokens=False)
    return orjson.dumps({"prompt": text})
