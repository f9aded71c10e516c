"""The last release knows no adapters. Beside it, they are refused or kept, and never mistaken."""

from tests.support.adapter_loads import LOAD, Trainer, adapters_of, ask
from tests.support.calls import complete


def test_adapters_are_safe_beside_the_last_release(fleet, versions, tmp_path, tiny, checkpoints):
    trainer = Trainer(tmp_path, tiny, checkpoints)
    old = {"environment": versions["old"].environment}
    gateway = fleet.start(enable_lora=True).gateway
    old_gateway = fleet.add_gateway(**old)
    fleet.wait_ready(1)
    for label in ("a1", "a2"):
        trainer.load(gateway, "a", label)
    assert ask(old_gateway, "a").status_code == 404

    fleet.add_worker(**old)
    fleet.wait_ready(2)
    refusal = gateway.post(LOAD, trainer.save("b", "b1"))
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "adapters_not_enabled")

    update = {"model_path": str(checkpoints["v1"]), "weight_version": "v1"}
    old_gateway.call("/update_weights_from_disk", update)
    assert old_gateway.get("/weight_history").is_success
    assert complete(old_gateway)["weight_versions"][0]["version"] == "v1"
    assert adapters_of(gateway)["a"]["workers"] == 1
    for _ in range(4):
        trainer.assert_serves(gateway, "a", "a2", base="v1")
