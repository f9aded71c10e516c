"""Stop tokens that leave a grammar no way on are the caller's fault, not the engine's."""

import pytest

from loadtest.harness.checkpoints import byte_tokenizer
from tests.support.dialects import DIALECTS


@pytest.fixture
def gateway(shared_fleet):
    return shared_fleet.gateway


def ask(gateway, dialect, stop, grammar, streaming):
    stop_token_ids = byte_tokenizer().encode(stop).ids
    return dialect.ask(
        gateway, stream=streaming, structured_outputs=grammar, stop_token_ids=stop_token_ids
    )


@pytest.mark.parametrize("dialect", DIALECTS, ids=repr)
@pytest.mark.parametrize("streaming", [True, False])
def test_one_that_the_answer_must_begin_with_is_a_400(gateway, dialect, streaming):
    asking = ask(gateway, dialect, "{", {"json_object": True}, streaming)
    assert "among stop_token_ids" in asking.finish().error["message"]
    assert asking.call.response.status == 400


@pytest.mark.parametrize("grammar", [{"regex": "[a-c]{3}:x"}, {"choice": ["ebb:", "flow:"]}])
@pytest.mark.parametrize("streaming", [True, False])
def test_so_is_one_that_it_needs_later(gateway, grammar, streaming):
    asking = ask(gateway, DIALECTS[0], ":", grammar, streaming)
    error = asking.finish().error
    assert (error["type"], error["param"]) == ("invalid_request_error", "stop_token_ids")
    assert asking.call.response.status == (200 if streaming else 400)
