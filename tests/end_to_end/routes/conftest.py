"""Three fleets with two adapters, behind two gateways that have limited callers."""

import json

import pytest

from loadtest.harness.adapters import write_adapter
from loadtest.harness.checkpoints import write_checkpoint
from tests.end_to_end.routes.calls import load

KEYS = """
callers.only-old = { keys = ["sk-old"], models = ["stable"] }
callers.only-tuned = { keys = ["sk-tuned"], models = ["tun*"] }
callers.nothing = { keys = ["sk-nothing"], models = ["chat"] }
"""


@pytest.fixture(scope="module")
def started(module_fleets, tmp_path_factory, tiny):
    """`other` has another vocabulary and a shorter context. `new` has its file in another form."""
    folder = tmp_path_factory.mktemp("routes")
    for name in ("new", "other"):
        path = write_checkpoint(folder / name) / "tokenizer.json"
        tokenizer = json.loads(path.read_text())
        if name == "other":
            vocabulary = tokenizer["model"]["vocab"]
            vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
        path.write_text(json.dumps(tokenizer, indent=3))
    (folder / "keys.toml").write_text(KEYS)
    module_fleets.add("old", enable_lora=True, step_ms=0)
    module_fleets.add("new", folder / "new", step_ms=0)
    module_fleets.add("other", folder / "other", step_ms=0, max_model_len=64)
    flags = {
        "admin_key": "sk-admin",
        "keys_file": folder / "keys.toml",
        "per_fleet": ["old:served-model-name=stable", "old:served-model-name=gpt-*"],
    }
    module_fleets.add_gateway(**flags)
    module_fleets.add_gateway(fleet=["other", "new", "old"], **flags)
    module_fleets.wait_ready()
    module_fleets.adapter = write_adapter(folder / "adapter", tiny)
    for name in ("tuned", "private"):
        load(module_fleets, name)
    return module_fleets


@pytest.fixture
def shared(started):
    yield started
    for name in ("old", "new"):
        started[name].gateway.call("/resume")
    for route in started.gateway.get("/routes").json()["routes"]:
        started.gateway.http.delete(f"/routes/{route['name']}")
    started.wait_ready()
    assert "Traceback" not in started.logs()
