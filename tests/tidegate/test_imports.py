"""What importing the package costs, and what it offers."""

import subprocess
import sys

from loadtest.harness.processes import clean_environment


def test_torch_is_loaded_only_for_the_trainers_client():
    script = """
import sys
import gateway.cli.main, tidegate
assert "torch" not in sys.modules
from tidegate import FleetError, TrainerClient
assert "torch" in sys.modules
"""
    done = subprocess.run(
        [sys.executable, "-c", script], env=clean_environment(), capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
