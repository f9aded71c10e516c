"""Where bodies are parsed: in what order, and with what answer if parsing raises."""

import asyncio
import json
import os
from types import SimpleNamespace

import pytest

from gateway.api.dialects import completions
from gateway.api.offload import Offload
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.directory import Directory, FleetNames
from gateway.settings import GatewaySettings
from gateway.text.codec import Codec, ServedModel
from loadtest.harness.checkpoints import byte_tokenizer
from loadtest.harness.processes import ROOT
from tidegate.protocol.commands import SOLE_CALLER
from tidegate.protocol.model import ModelCard, TokenizerFiles
from tidegate.runtime.errors import ApiError


class Panic(BaseException):
    """Like the one that a Rust library raises."""


def panic(body, catalog):
    raise Panic("index out of bounds")


def end_children(offload):
    for child in offload._idle_children:
        if child._process:
            child._process.communicate()  # it ends when its input does


def process_id(body, catalog):
    return os.getpid()


@pytest.mark.parametrize("size", [1 << 12, 1 << 20], ids=["on a thread", "in the child"])
def test_a_panic_in_parsing_fails_only_its_request(size, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    files = TokenizerFiles(byte_tokenizer().to_str(), chat_templates={}, special_tokens={})
    model = SimpleNamespace(card=None, adapters=None, codec=object(), files=files)
    catalog = Catalog({"f": model}, GatewaySettings())
    offload = Offload(GatewaySettings())

    async def parse_in_turn():
        parser = await offload.start(process_id, bytes(size), catalog, SOLE_CALLER)
        with pytest.raises(RuntimeError, match="panicked"):
            await offload.start(panic, bytes(size), catalog, SOLE_CALLER)
        assert await offload.start(process_id, bytes(size), catalog, SOLE_CALLER) == parser

    try:
        asyncio.run(parse_in_turn())
    finally:
        end_children(offload)


async def test_an_ordinary_body_passes_its_own_callers_large_ones():
    catalog = Catalog({}, GatewaySettings())
    offload = Offload(GatewaySettings())
    started = []

    def note_size(body, catalog):
        started.append(len(body))

    sizes = [1 << 18] * 10 + [1 << 12]
    await asyncio.gather(
        *(offload.start(note_size, bytes(size), catalog, SOLE_CALLER) for size in sizes)
    )
    assert started.index(1 << 12) < 6


@pytest.mark.parametrize("size", [0, 1 << 20], ids=["on the loop", "in the child"])
def test_a_body_chooses_the_fleet_that_serves_its_model(size):
    files = TokenizerFiles(byte_tokenizer().to_str(), chat_templates={}, special_tokens={})

    def served(name, context):
        card = ModelCard(name, "", context, 256, "float32", "cpu", "raw_logprobs", [], {}, 1)
        return ServedModel(card, files, Codec(files))

    models = {"first": served("small", 10), "second": served("large", 100)}
    directory = Directory({fleet: FleetNames(each.card.name) for fleet, each in models.items()})
    catalog = Catalog(models, GatewaySettings(fleet="first,second"), directory=directory)
    offload = Offload(GatewaySettings())

    async def parse(**fields):
        body = json.dumps({"prompt": [5], "max_tokens": 1000, **fields}).encode() + b" " * size
        request = (await offload.start(completions.parse, body, catalog, SOLE_CALLER)).request
        return request.fleet, request.sampling.max_tokens

    async def parse_in_turn():
        assert await parse(model="small") == ("first", 10)
        assert await parse(model="large") == ("second", 100)
        with pytest.raises(ApiError, match="has 'small', 'large'"):
            await parse(model="other")

    try:
        asyncio.run(parse_in_turn())
    finally:
        end_children(offload)
