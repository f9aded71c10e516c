"""A checkpoint that the worker may not read."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from engine_worker.checkpoints.files import open_checkpoint
from engine_worker.checkpoints.tensor import WeightsError
from tests.engine_worker.checkpoints.folders import load, sidecar_spec

NOBODY = 65534
PATHS = [
    "..",
    ".",
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "model-00001-of-00001.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates",
]


@pytest.fixture
def folder(tiny):
    # pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory() as top:
        folder = Path(shutil.copytree(tiny, Path(top, "run", "model")))
        (folder / "model.safetensors").rename(folder / PATHS[5])
        (folder / PATHS[4]).write_text(f'{{"weight_map": {{"any": "{PATHS[5]}"}}}}')
        for name in ("generation_config.json", "special_tokens_map.json", "added_tokens.json"):
            (folder / name).write_text("{}")
        (folder / "chat_template.jinja").write_text("A")
        (folder / "additional_chat_templates").mkdir()
        for path in [Path(top), *Path(top).rglob("*")]:
            path.chmod(0o755)
        yield folder


@contextlib.contextmanager
def refused_for(path):
    """Closes `path`, and expects an error that says so. Root reads anything, so it steps down."""
    user = os.geteuid()
    words = f"{path} has owner {user}, group {path.stat().st_gid} and mode 0200.*chmod"
    path.chmod(0o200)
    os.seteuid(user or NOBODY)
    try:
        with pytest.raises(WeightsError, match=words):
            yield
    finally:
        os.seteuid(user)
        path.chmod(0o755)


@pytest.mark.parametrize("name", PATHS)
def test_start_up_names_the_owner_and_mode(folder, name):
    load(folder)  # also imports what another user might not be allowed to
    with refused_for((folder / name).resolve()):
        load(folder)


@pytest.mark.parametrize("name", PATHS)
def test_an_update_names_the_owner_and_mode(folder, name):
    spec = sidecar_spec(folder)
    checkpoint = open_checkpoint(str(folder), spec, None, committed=False)
    with refused_for((folder / name).resolve()), checkpoint:
        pass


def test_a_link_is_followed_to_the_folder_that_is_closed(folder):
    blobs = folder.with_name("blobs")
    blobs.mkdir()
    (folder / PATHS[5]).symlink_to((folder / PATHS[5]).rename(blobs / "weights"))
    load(folder)
    with refused_for(blobs):
        load(folder)
