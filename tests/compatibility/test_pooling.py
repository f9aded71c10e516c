"""A model that embeds, beside a gateway of the last release."""

from loadtest.harness.waiting import wait_for
from tests.support.pooling_models import write_embedder


def test_an_old_gateway_never_takes_an_embedding_model_for_one_that_generates(fleet, versions):
    fleet.start(model=write_embedder(fleet.folder / "embedder"))
    old = fleet.add_gateway(environment=versions["old"].environment)
    wait_for(lambda: "logprobs_mode" in old.get("/status").text, describe=fleet.logs)
    assert old.get("/ready").status_code == 503
    assert old.post("/v1/completions", {"model": "tiny", "prompt": "Hi"}).status_code == 503
    assert fleet.gateway.post("/v1/embeddings", {"model": "tiny", "input": "Hi"}).status_code == 200
