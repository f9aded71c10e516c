from importlib.metadata import distribution

import anthropic
import openai
import pytest

from loadtest.harness.checkpoints import write_checkpoint
from tests.gateway.api.dialects import scripted_worker

KEY = "agents-key"


@pytest.fixture(scope="module")
def gateway(module_fleet):
    """A scripted model under Qwen3's published template."""
    template = distribution("trl").locate_file("trl/chat_templates/qwen3.jinja").read_text()
    module_fleet.model = write_checkpoint(module_fleet.folder / "model", chat_template=template)
    module_fleet.common["served_model_name"] = '["tiny", "gpt-5", "claude-tide"]'
    keys = {"api_key": KEY, "admin_key": "admin-key"}
    return module_fleet.start(gateway=keys, module=scripted_worker.__name__, step_ms=0.5).gateway


@pytest.fixture
def client_options():
    """With strict validation, a reply that doesn't fit the SDK's own types raises."""
    return {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}


@pytest.fixture
def openai_client(gateway, client_options):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", **client_options) as client:
        yield client


@pytest.fixture
def anthropic_client(gateway, client_options):
    with anthropic.Anthropic(base_url=gateway.url, **client_options) as client:
        yield client


@pytest.fixture
async def async_openai(gateway, client_options):
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", **client_options) as client:
        yield client


@pytest.fixture
async def async_anthropic(gateway, client_options):
    async with anthropic.AsyncAnthropic(base_url=gateway.url, **client_options) as client:
        yield client


@pytest.fixture
def prompt_of(gateway):
    """The text of the prompt that a body makes."""

    def read(path, body):
        reply = gateway.call(path, body | {"return_token_ids": True})
        return gateway.call("/detokenize", {"tokens": reply["prompt_token_ids"]})["prompt"]

    return read
