"""Downloading a model's files from the Hugging Face hub."""

import re
import sys
from pathlib import Path

from huggingface_hub import constants, model_info, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

from engine_worker.checkpoints.tensor import NotFoundError, WeightsError

_LONGEST_CAUSE = 400
_COMMIT = re.compile("[0-9a-f]{40}")


def download(model_id: str, files: list[str], revision: str | None) -> Path:
    """The cache's folder for the model, once it has the files that match the patterns `files`.

    If the hub fails, this is whichever commit the cache has for `revision`. Raises WeightsError.
    """
    try:
        # The client draws progress bars on standard error, even when it has nothing to download.
        # They would break up the JSON log, so they are shown only to someone at a terminal.
        _show_progress_bars(sys.stderr.isatty() and not _is_cached(model_id, files, revision))
        return Path(snapshot_download(model_id, revision=revision, allow_patterns=files))
    except Exception as error:  # the client's errors share no base class
        raise _not_given(model_id, error) from error


def download_current(model_id: str, files: list[str], revision: str | None) -> Path:
    """As `download`, but the hub itself must say which commit a branch or a tag is at."""
    # Whoever sets HF_HUB_OFFLINE fills the cache by other means, and has it stand for the hub.
    if constants.HF_HUB_OFFLINE or _COMMIT.fullmatch(revision or ""):
        return download(model_id, files, revision)
    try:
        commit = model_info(model_id, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
    except HfHubHTTPError as error:
        raise _not_given(model_id, error) from error
    except Exception as error:
        raise WeightsError(
            f"{model_id!r} is not a folder, and the hub can't be asked for its present commit: "
            f"{_explain(error)}; to take a commit from the cache, roll it out by its hash"
        ) from error
    # Only a download by the branch's name moves it in the cache, which a later start may rely on.
    folder = download(model_id, files, revision)
    return folder if folder.name == commit else download(model_id, files, commit)


def _not_given(model_id: str, error: Exception) -> WeightsError:
    kind = NotFoundError if _is_absent(error) else WeightsError
    return kind(
        f"{model_id!r} is neither a folder nor a model that the hub gives: {_explain(error)}"
    )


def _is_absent(error: Exception) -> bool:
    if not isinstance(error, HfHubHTTPError):
        return constants.HF_HUB_OFFLINE and isinstance(error, FileNotFoundError)
    # To a stranger, the hub answers 401 for a model that doesn't exist.
    return error.response.status_code in (401, 404) and not isinstance(error, GatedRepoError)


def _explain(error: Exception) -> str:
    # The client reports some of the hub's refusals as a file that is missing from its cache.
    refusal = error if isinstance(error, HfHubHTTPError) else error.__cause__
    if not isinstance(refusal, HfHubHTTPError):
        return _one_line(str(error) or type(error).__name__)
    status = refusal.response.status_code
    words = _one_line(refusal.server_message or refusal.response.reason_phrase)
    answer = f'the hub answered {status}, "{words}"'
    if isinstance(refusal, GatedRepoError):
        return (
            f"{answer}; the model is gated, so ask for access on its page, "
            "and give the workers that account's token in HF_TOKEN"
        )
    if isinstance(refusal, RevisionNotFoundError):
        return f"{answer}; check --revision, or a rollout's --source-revision"
    if status in (401, 403, 404):
        # The hub doesn't tell a stranger whether a private model exists.
        return (
            f"{answer}; check the spelling, and if the model is private or gated, "
            "give the workers a token that may read it in HF_TOKEN"
        )
    return answer


def _one_line(text: str) -> str:
    return " ".join(text.split())[:_LONGEST_CAUSE]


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
