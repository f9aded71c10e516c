"""Downloading a model's files from the Hugging Face hub."""

import sys
from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars


def download(model_id: str, files: list[str], revision: str | None) -> Path:
    """The cache's folder for the model, once it has the files that match the patterns `files`."""
    # The client draws progress bars on standard error, even when it has nothing to download. They
    # would break up the JSON log, so they are shown only to someone who is waiting at a terminal.
    _show_progress_bars(sys.stderr.isatty() and not _is_cached(model_id, files, revision))
    return Path(snapshot_download(model_id, revision=revision, allow_patterns=files))


def _is_cached(model_id: str, files: list[str], revision: str | None) -> bool:
    try:
        snapshot_download(model_id, revision=revision, allow_patterns=files, local_files_only=True)
    except FileNotFoundError:
        return False
    return True


def _show_progress_bars(show: bool) -> None:
    # The client obeys this environment variable over its switch, and warns if the two disagree.
    if constants.HF_HUB_DISABLE_PROGRESS_BARS is not None:
        return
    if show:
        enable_progress_bars()
    else:
        disable_progress_bars()
