"""sentence-transformers, against which embeddings are checked and timed."""

import atexit
import functools
import importlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_REQUIREMENTS = Path(__file__).with_name("sentence_transformers_requirements.txt")


@functools.cache
def import_sentence_transformers() -> Any:
    """It is installed for this process alone, since workers must do without SciPy and the rest."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    pip_install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder]
    pip_install += ["--no-deps", "--no-compile", "--only-binary", ":all:"]
    subprocess.run([*pip_install, "-r", _REQUIREMENTS], check=True)
    sys.path.append(folder)
    return importlib.import_module("sentence_transformers")
