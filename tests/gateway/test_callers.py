"""When a gateway refuses to start for want of a key, and what it says of a broken keys file."""

import subprocess
import sys

import pytest

from gateway.callers import Keys
from gateway.settings import GatewaySettings
from loadtest.harness.processes import clean_environment
from loadtest.harness.waiting import wait_for
from tidegate.runtime.lifetime import Fatal

BOTH = '[callers.ann]\nkeys = ["ann-secret"]\n[callers.bob]\nkeys = ["bob-secret"]\n'
ANN = '[callers.ann]\nkeys = ["ann-secret"]\n'


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "gateway.example"])
@pytest.mark.parametrize("admin_key", [(), ("admin-secret",)])
def test_beyond_loopback_inference_needs_a_key_or_insecure(host, admin_key):
    def keys(**settings):
        return Keys(GatewaySettings(host=host, admin_key=admin_key, **settings))

    with pytest.raises(Fatal, match=r"--api-key .* --insecure"):
        keys()
    assert keys(insecure=True).open_to_the_network
    assert not keys(api_key=("a",)).open_to_the_network


@pytest.mark.parametrize(
    "arguments",
    [
        ["serve"],
        ["serve", "--admin-key=a"],
        ["gateway", "--redis=unix:///nonexistent"],
        ["gateway", "--redis=unix:///nonexistent", "--processes=2"],
    ],
    ids=" ".join,
)
def test_a_command_that_would_be_open_says_so_in_one_line_before_it_listens(arguments):
    # No machine has this address, so listening on it would fail with another message.
    command = [sys.executable, "-m", "gateway.cli.main", *arguments, "--host=192.0.2.1"]
    done = subprocess.run(
        command, env=clean_environment(), capture_output=True, text=True, timeout=60
    )
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert "--api-key (TIDEGATE_API_KEY)" in line


def test_an_insecure_gateway_logs_what_is_open(fleet):
    # The inherited socket is on loopback whatever --host says.
    gateway = fleet.add_gateway(host="0.0.0.0", insecure=True, admin_key="admin-secret")
    (warning,) = wait_for(lambda: gateway.events("open to the network without a key"))
    assert warning["routes"] == "inference"


@pytest.mark.slow
def test_a_broken_keys_file_is_in_status_and_metrics_until_it_is_mended(fleet, tmp_path):
    file = tmp_path / "keys.toml"

    def write(content):
        draft = tmp_path / "draft"
        draft.write_bytes(content.encode("latin-1"))
        draft.replace(file)

    def wait_for_error(words):
        wait_for(lambda: words in (gateway.status()["keys_error"] or "no error"))
        assert gateway.metric("tidegate_keys_file_error") == (words != "no error")

    def call_as_bob():
        return gateway.get("/openapi.json", headers={"authorization": "Bearer bob-secret"})

    write(BOTH)
    gateway = fleet.add_gateway(keys_file=file, admin_key="admin-secret")
    wait_for_error("no error")
    for content, words in [
        (ANN + "wieght = 2\n", "a setting other than"),
        (BOTH, "no error"),  # the very text that is in force
        (ANN + "[", "not valid TOML"),
        (None, "can't read it"),
        (ANN + "[", "not valid TOML"),
        (ANN + "# \xe9", "UTF-8"),
        (ANN.replace("ann]", "admin]"), "no caller may be named"),
    ]:
        file.unlink() if content is None else write(content)
        wait_for_error(words)
        assert call_as_bob().status_code == 200
    write(ANN)
    wait_for_error("no error")
    assert call_as_bob().status_code == 401
