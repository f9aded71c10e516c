"""A bad keys file or OTEL_ variable ends each command with one line, before any child starts."""

import subprocess
import sys

import pytest

from loadtest.harness.processes import clean_environment

pytestmark = pytest.mark.parametrize(
    "words",
    [
        ["serve", "no-model"],
        ["gateway", "--redis=redis://127.0.0.1:1"],
        ["gateway", "--redis=redis://127.0.0.1:1", "--processes=2"],
    ],
)


def refusal(*words, **variables):
    command = [sys.executable, "-m", "gateway.cli.main", *words, "--port=0"]
    environment = clean_environment(**variables)
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    return line


def test_a_broken_keys_file_is_explained(tmp_path, words):
    path = tmp_path / "keys.toml"
    path.write_text("[callers.a]\nkeys = [sk-1]")
    assert "not valid TOML, at line 2" in refusal(*words, f"--keys-file={path}")


def test_a_variable_that_the_tracing_sdk_refuses_is_explained(words):
    line = refusal(
        *words, OTEL_EXPORTER_OTLP_ENDPOINT="http://127.0.0.1:1", OTEL_BSP_MAX_QUEUE_SIZE="10"
    )
    assert "OTEL_ variable is wrong: max_export_batch_size" in line
