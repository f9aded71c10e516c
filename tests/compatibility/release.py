"""The last release, installed from this repository's history, beside the code under test."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from loadtest.harness.fleet import ROOT, clean_environment

RELEASE_COMMIT = "c9fa9bec6d545507660224e8ca6a6e763b035f54"


@dataclass(frozen=True)
class Version:
    """One version of Tidegate that processes can be started from."""

    source: Path  # its repository's files
    packages: Path  # where Python finds it

    @property
    def environment(self):
        # `python -m` looks in the working folder first, which is the checkout.
        return {"PYTHONPATH": str(self.packages), "PYTHONSAFEPATH": "1"}

    def python(self, *arguments, **variables):
        environment = clean_environment(**self.environment, **variables)
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    def evaluate(self, script, *arguments):
        """Run a script that prints JSON, and give the value."""
        done = self.python("-c", script, *arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


CHECKOUT = Version(ROOT, ROOT)


def install_release(folder):
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE_COMMIT], capture_output=True)
    if archive.returncode:
        reason = f"this clone lacks the release's commit {RELEASE_COMMIT[:7]}; try `git fetch --unshallow`"
        if os.environ.get("CI") == "true":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    release = Version(source=folder / "source", packages=folder / "packages")
    release.source.mkdir()
    subprocess.run(["tar", "-x", "-C", release.source], input=archive.stdout, check=True)
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
    ]
    subprocess.run([*install, "--target", release.packages, release.source], check=True)
    return release
