"""A drain never leaves a fleet without a worker, or with two kinds."""

import shutil

import pytest

from loadtest.harness.waiting import wait_for


def test_the_last_worker_is_not_drained_while_it_sleeps(gateway):
    (worker,) = gateway.status()["workers"]
    gateway.call("/sleep", level=2)
    wait_for(lambda: gateway.status()["workers"][0]["state"] == "stale")
    assert gateway.post("/drain_worker", {"worker": worker["id"]}).status_code == 409
    gateway.call("/wake_up")
    assert gateway.reason() is None


@pytest.mark.slow
def test_a_new_worker_is_compared_with_a_drained_one(fleet, tiny, tmp_path):
    gateway = fleet.start(workers=2).gateway
    drained, killed = fleet.workers
    workers = gateway.status()["workers"]
    (id,) = [each["id"] for each in workers if each["url"].endswith(f":{drained.port}")]
    gateway.call("/drain_worker", {"worker": id})
    killed.kill()
    wait_for(lambda: len(gateway.status()["workers"]) == 1)

    other = shutil.copytree(tiny, tmp_path / "other" / tiny.name)
    (other / "chat_template.jinja").write_text("{{ messages[0].content }}")
    newcomer = fleet.add_worker(other)
    wait_for(lambda: "would answer differently" in newcomer.output(), describe=newcomer.output)
    gateway.call("/drain_worker", {"worker": id, "undo": True})
    fleet.wait_ready(1)
