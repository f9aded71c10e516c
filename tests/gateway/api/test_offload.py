"""Whatever parsing a body raises, its caller gets an exception that is answered with a 500."""

import asyncio
import os
from types import SimpleNamespace

import pytest

from gateway.api.offload import Offload
from gateway.settings import GatewaySettings
from loadtest.harness.checkpoints import byte_tokenizer
from loadtest.harness.processes import ROOT
from tidegate.protocol.model import TokenizerFiles


class Panic(BaseException):
    """Like the one that a Rust library raises."""


def panic(body, validator):
    raise Panic("index out of bounds")


def process_id(body, validator):
    return os.getpid()


@pytest.mark.parametrize("size", [10, 1 << 20], ids=["on a thread", "in the child"])
def test_a_panic_in_parsing_fails_only_its_request(size, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    files = TokenizerFiles(byte_tokenizer().to_str(), chat_templates={}, special_tokens={})
    model = SimpleNamespace(card=None, codec=object(), files=files)
    offload = Offload(GatewaySettings())

    async def parse_in_turn():
        parser = await offload.start(process_id, bytes(size), model)
        with pytest.raises(RuntimeError, match="panicked"):
            await offload.start(panic, bytes(size), model)
        assert await offload.start(process_id, bytes(size), model) == parser

    try:
        asyncio.run(parse_in_turn())
    finally:
        if offload._child:
            offload._child.communicate()  # it ends when its input does
