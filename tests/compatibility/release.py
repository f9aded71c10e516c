"""The last release, installed from this repository's history, beside the code under test."""

import os

import pytest

from loadtest.harness.versions import CHECKOUT, UnknownCommit, install_commit

__all__ = ["CHECKOUT", "install_release"]

RELEASE_COMMIT = "c9fa9bec6d545507660224e8ca6a6e763b035f54"


def install_release(folder):
    """A shallow clone lacks the release. The tests then skip, except in CI, where they fail."""
    try:
        return install_commit(RELEASE_COMMIT, folder)
    except UnknownCommit:
        commit = RELEASE_COMMIT[:7]
        reason = f"this clone lacks the release's commit {commit}; try `git fetch --unshallow`"
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
