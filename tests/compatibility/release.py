"""The last release, installed from this repository's history, beside the code under test."""

import os
import subprocess

import pytest

from loadtest.harness.processes import ROOT
from loadtest.harness.versions import CHECKOUT, RELEASE_COMMIT, install_commit

__all__ = ["CHECKOUT", "install_release", "require_release"]


def require_release():
    """A shallow clone lacks the release. The tests then skip, except in CI, where they fail."""
    look_up = ["git", "-C", ROOT, "cat-file", "-e", RELEASE_COMMIT]
    if subprocess.run(look_up, capture_output=True).returncode == 0:
        return
    commit = RELEASE_COMMIT[:7]
    reason = f"this clone lacks the release's commit {commit}; try `git fetch --unshallow`"
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def install_release(folder):
    require_release()
    return install_commit(RELEASE_COMMIT, folder)
