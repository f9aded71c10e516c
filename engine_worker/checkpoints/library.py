"""Importing transformers, which takes over half a second, and brings torch unless it is hidden."""

import functools
import os
import sys
from typing import Any

_LONGEST_CAUSE = 300


def hide_torch() -> None:
    """For a process that computes nothing. From now on, torch looks as if it weren't installed.

    transformers imports torch wherever it finds it, and has no switch against that.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # or it would say that torch is missing


@functools.cache
def import_transformers() -> Any:
    import transformers

    # Its own handler would write lines that are not JSON.
    transformers.logging.disable_default_handler()
    transformers.logging.enable_propagation()
    return transformers


def one_line(error: Exception) -> str:
    """transformers' errors may have many lines, and an operator gets one."""
    cause = " ".join(str(error).split())[:_LONGEST_CAUSE]
    return f"{type(error).__name__}: {cause}"
