"""An update that the host has no memory for fails, and the worker is not killed for it."""

import pytest
from safetensors.torch import load_file

from tests.support.contained_worker import limit_container
from tidegate import FleetError, TrainerClient

GIB = 1 << 30


def test_an_update_that_does_not_fit_names_the_limit_and_the_old_weights_serve_on(
    fleet, checkpoints, tmp_path
):
    host = tmp_path / "host"
    limit_container(host, limit=GIB, used=GIB)
    environment = {"HOST_ROOT": str(host)}
    fleet.start(engine="torch", module="tests.support.contained_worker", environment=environment)

    def answer():
        body = {"prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0}
        return fleet.gateway.post("/v1/completions", body).json()["choices"][0]["text"]

    before = answer()
    cause = "of host memory, but the container's limit of 1,024 MiB has 0 to spare"
    with TrainerClient(fleet.gateway.url) as trainer:
        with pytest.raises(FleetError, match=cause):
            trainer.update_from_disk(str(checkpoints["v1"]), "v1")
        with pytest.raises(FleetError, match=cause):
            trainer.push(load_file(checkpoints["v1"] / "model.safetensors"), "v1")
        assert answer() == before

        limit_container(host, limit=2 * GIB, used=GIB)
        trainer.update_from_disk(str(checkpoints["v1"]), "v1")
    assert answer() != before
