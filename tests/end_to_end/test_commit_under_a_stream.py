"""A token's logprob is that of the weights that it names, whenever the commit comes."""

from itertools import cycle

import pytest
import torch

from loadtest.harness.waiting import wait_for
from tests.support.calls import Call, stream
from tests.support.logprobs import model_of

PROMPT = list(range(5, 45))
TOKENS_AFTER = 20


class Scene:
    """A fleet on the torch engine, and the model behind each label that it has had."""

    def __init__(self, fleet, checkpoints):
        self.fleet = fleet
        self.gateway = fleet.gateway
        self.models = {"default": model_of(fleet.model)}
        self._folders = cycle(checkpoints.values())

    def commit(self):
        folder = next(self._folders)
        label = f"step-{len(self.models)}"
        self.models[label] = model_of(folder)
        body = {"model_path": str(folder), "weight_version": label}
        self.gateway.call("/update_weights_from_disk", body)

    def begin_stream(self):
        return stream(self.gateway, PROMPT, temperature=1, seed=1, logprobs=0).read_tokens(3)

    def errors_by_span(self, call):
        """Ends the stream, and gives each span's largest distance from its own weights."""
        generated = self.fleet.total("generated_tokens")
        wait_for(lambda: self.fleet.total("generated_tokens") > generated + TOKENS_AFTER)
        self.gateway.call("/pause", mode="abort")
        tokens = call.finish().tokens()
        scored = [choice["logprobs"] for choice in call.choices() if choice["logprobs"]]
        found = torch.tensor([entry["logprob"] for part in scored for entry in part["content"]])
        errors = []
        for span in call.terminal()["weight_versions"]:
            with torch.no_grad():
                logits = self.models[span["version"]](torch.tensor([PROMPT + tokens])).logits
            logprobs = logits[0, len(PROMPT) - 1 : -1].log_softmax(-1)
            expected = logprobs[range(len(tokens)), tokens]
            errors.append((found - expected)[span["start"] : span["end"]].abs().max().item())
        return errors


@pytest.fixture(scope="module")
def started(module_fleet, checkpoints):
    module_fleet.common["lease"] = 30
    return Scene(module_fleet.start(engine="torch", device="cpu", overlap="on"), checkpoints)


@pytest.fixture
def scene(started):
    yield started
    started.gateway.call("/resume")
    started.fleet.wait_clean()


def test_a_commit_with_no_pause_recomputes_running_streams(scene):
    call = scene.begin_stream()
    scene.commit()
    assert scene.errors_by_span(call) == pytest.approx([0, 0], abs=1e-3)


def test_a_commit_recomputes_streams_that_a_wait_pause_is_finishing(scene):
    call = scene.begin_stream()
    with Call(scene.gateway, "/pause?mode=wait&clear_cache=false"):
        wait_for(lambda: scene.gateway.reason() == "pausing")
        scene.commit()
        assert scene.errors_by_span(call) == pytest.approx([0, 0], abs=1e-3)


def test_kv_is_kept_only_for_the_commits_within_a_pause_that_asks_for_it(scene):
    call = scene.begin_stream()
    scene.gateway.call("/pause", mode="keep", clear_cache=False)
    scene.commit()
    scene.gateway.call("/resume")
    generated = scene.fleet.total("generated_tokens")
    wait_for(lambda: scene.fleet.total("generated_tokens") > generated + TOKENS_AFTER)
    scene.commit()
    before, kept, recomputed = scene.errors_by_span(call)
    assert kept > 0.01
    assert [before, recomputed] == pytest.approx([0, 0], abs=1e-3)
