"""One gateway in front of several fleets."""

import pytest


@pytest.fixture(scope="module")
def started(module_fleets):
    module_fleets.add("a")
    module_fleets.add("b", max_model_len=64)
    return module_fleets.start(per_fleet="a:served-model-name=gpt-*")


def test_a_body_chooses_its_fleet_by_its_model(started):
    for name, answerer in [("a", "a"), ("b", "b"), ("gpt-5", "a")]:
        body = {"model": name, "prompt": "hi", "max_tokens": 2}
        assert started.gateway.call("/v1/completions", body)["model"] == answerer
    assert started["b"].gateway.call("/v1/completions", {"prompt": "hi"})["model"] == "b"
