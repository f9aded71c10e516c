"""The programs that these tests need beyond Python."""

import os
import shutil

import pytest

from loadtest.harness.processes import ROOT


def program(name):
    """Its path. Without it the test is skipped, except in CI, where a skip would pass unnoticed."""
    search_path = os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"]])
    path = shutil.which(name, path=search_path)
    if path:
        return path
    reason = f"{name} is not installed; docs/status.md lists what the chart's tests need"
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
