"""Versions of Tidegate side by side: this checkout, and commits installed from its git history."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadtest.harness.processes import ROOT, clean_environment

# The last release.
RELEASE_COMMIT = "2a532b979ac2e9c10d06d7dce2dadc17d9f71775"


class UnknownCommit(Exception):
    """The git history lacks the commit, perhaps because the clone is shallow."""


@dataclass(frozen=True)
class Version:
    """One version of Tidegate that processes can be started from."""

    source: Path  # its repository's files
    packages: Path  # where Python finds it

    @property
    def environment(self) -> dict[str, str]:
        # `python -m` looks in the working folder first, where it would find the checkout's code.
        # PYTHONSAFEPATH turns that off.
        return {"PYTHONPATH": str(self.packages), "PYTHONSAFEPATH": "1"}

    def python(self, *arguments: object, **variables: str) -> subprocess.CompletedProcess[str]:
        """Run Python on this version, with `variables` added to its environment."""
        environment = clean_environment(**self.environment, **variables)
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    def evaluate(self, script: str, *arguments: object, **variables: str) -> Any:
        """Run a script that prints JSON, and return the value."""
        done = self.python("-c", script, *arguments, **variables)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


CHECKOUT = Version(source=ROOT, packages=ROOT)


def install_commit(commit: str, folder: Path) -> Version:
    """Install a commit into an empty folder. It shares this environment's dependencies."""
    git_archive = ["git", "-C", str(ROOT), "archive", "--end-of-options", commit]
    archive = subprocess.run(git_archive, capture_output=True)
    if archive.returncode:
        raise UnknownCommit(commit)

    version = Version(source=folder / "source", packages=folder / "packages")
    version.source.mkdir()
    subprocess.run(["tar", "-x", "-C", version.source], input=archive.stdout, check=True)

    pip_install = [sys.executable, "-m", "pip", "install", "--quiet"]
    pip_install += ["--no-deps", "--no-build-isolation"]
    subprocess.run([*pip_install, "--target", version.packages, version.source], check=True)
    return version
