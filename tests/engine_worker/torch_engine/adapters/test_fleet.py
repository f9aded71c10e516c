"""A real worker behind a gateway, against PEFT's own logprobs."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from loadtest.harness.checkpoints import write_checkpoint
from tests.engine_worker.torch_engine.adapters.test_logprobs import PATTERNS
from tests.engine_worker.torch_engine.adapters.training import Trained
from tests.engine_worker.torch_engine.driving import prompt, reference
from tests.support.calls import GENERATE, generate
from tests.support.hub import serving_hub

LOAD = "/v1/load_lora_adapter"
PROMPT = prompt(40)  # two full blocks, which the prefix cache keeps


def assert_all_match(fleet, logprobs_by_name):
    """The requests are sent at once. None names the base model."""

    def ask(name):
        body = generate(PROMPT, logprobs=0) | ({"model": name} if name else {})
        return fleet.gateway.call(GENERATE, body)["choices"][0]

    with ThreadPoolExecutor() as threads:
        choices = list(threads.map(ask, logprobs_by_name))
    for choice, logprobs in zip(choices, logprobs_by_name.values(), strict=True):
        expected = logprobs(PROMPT + choice["token_ids"])[len(PROMPT) - 1 : -1].max(1).values
        found = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert found == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.slow
def test_adapters_from_a_folder_and_the_hub_and_then_a_swap_from_the_same_folder(fleet, tmp_path):
    base = fleet.model = write_checkpoint(tmp_path / "base")
    policy = Trained(base, tmp_path / "policy")
    published = Trained(base, tmp_path / "published", 1, use_rslora=True, **PATTERNS)
    with serving_hub({"1" * 40: published.folder}) as url:
        environment = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "cache")}
        fleet.start(engine="torch", device="cpu", enable_lora=True, environment=environment)
        load = partial(fleet.gateway.http.post, LOAD)
        from_folder = {"lora_name": "policy", "lora_path": str(policy.folder)}
        load(json=from_folder).raise_for_status()
        load(json={"lora_name": "published", "lora_path": "org/model"}).raise_for_status()
    expected = {
        None: partial(reference, base),
        "policy": policy.logprobs,
        "published": published.logprobs,
    }
    assert_all_match(fleet, expected)

    expected["policy"] = Trained(base, policy.folder, 2, r=7).logprobs
    load(json=from_folder | {"load_inplace": True}).raise_for_status()
    assert_all_match(fleet, expected)

    Trained(base, policy.folder, 3, use_dora=True)
    refusal = load(json=from_folder | {"load_inplace": True})
    assert (refusal.status_code, "use_dora" in refusal.text) == (400, True)
    assert_all_match(fleet, expected)
