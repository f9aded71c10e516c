"""A short run of tests in an environment with the lowest or the newest dependencies that we allow.

python -m tests.dependencies lowest|newest [--own-torch]
"""

import argparse
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
_TESTS = ("tests/dependencies", "tests/tidegate/runtime/test_server.py")
_TEST_TOOLS = ("psutil", "pytest", "pytest-asyncio", "pytest-timeout")
# torch, and what its builds for CUDA bring.
_TORCH_FOLDERS = ("torch", "torchgen", "functorch", "torch-*", "triton*", "nvidia*", "cuda*")


def floors():
    """Each dependency's lowest allowed version."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lowest = {}
    for requirement in map(Requirement, project["dependencies"]):
        bounds = {bound.operator: bound.version for bound in requirement.specifier}
        if ">=" not in bounds:
            raise SystemExit(f"pyproject.toml gives {requirement.name} no lowest version")
        lowest[requirement.name] = bounds[">="]
    return lowest


def lend_torch(folder):
    """Link this environment's torch into that one. Another release would be several GB."""
    ours = Path(sysconfig.get_path("platlib"))
    theirs = Path(sysconfig.get_path("platlib", "venv", vars={"platbase": folder}))
    for pattern in _TORCH_FOLDERS:
        for path in ours.glob(pattern):
            (theirs / path.name).symlink_to(path)


def make_environment(end, folder, *, own_torch):
    venv.create(folder, clear=True, symlinks=True)
    pins = floors() if end == "lowest" else {}
    if not own_torch:
        lend_torch(folder)
        # Without this pin, pip might replace torch, and delete our copy through the links.
        pins["torch"] = version("torch")
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    wanted = [f"{name}=={release}" for name, release in pins.items()]
    # Compiling all of transformers would take longer than the tests.
    install = ["install", "--progress-bar=off", "--no-compile", ROOT, *wanted, *_TEST_TOOLS]
    subprocess.run([*pip, *install], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("end", choices=("lowest", "newest"))
    parser.add_argument("--own-torch", action="store_true", help="install that end's torch too")
    flags = parser.parse_args()
    folder = ROOT / ".venv" / flags.end
    make_environment(flags.end, folder, own_torch=flags.own_torch)
    sys.exit(subprocess.call([folder / "bin/pytest", *_TESTS], cwd=ROOT))
