"""A caller's limits, beside workers of the last release."""

from loadtest.harness.waiting import wait_for
from tests.support.calls import GENERATE, generate, stream

CHAT = {"authorization": "Bearer sk-chat"}
BATCH = {"authorization": "Bearer sk-batch"}
FILE = """
callers.chat.keys = ["sk-chat"]
callers.batch = { keys = ["sk-batch"], max_running = 2 }
"""


def test_a_caller_with_max_running_is_served_only_by_workers_that_keep_it(fleet, versions):
    (fleet.folder / "keys.toml").write_text(FILE)
    old = fleet.add_worker(environment=versions["old"].environment)
    gateway = fleet.add_gateway(keys_file=fleet.folder / "keys.toml", admin_key="sk-admin")
    fleet.wait_ready(1)
    assert gateway.post(GENERATE, generate(), headers=CHAT).status_code == 200
    refused = gateway.post(GENERATE, generate(), headers=BATCH)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "max_running")

    new = fleet.add_worker(step_ms=1)
    fleet.wait_ready(2)
    calls = [stream(gateway, headers=BATCH) for _ in range(5)]
    assert [call.response.status for call in calls] == [200] * 5
    wait_for(lambda: (new.stats()["running"], new.stats()["waiting"]) == (2, 3))
    assert old.stats()["running"] == 0
