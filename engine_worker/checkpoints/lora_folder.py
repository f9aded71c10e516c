"""Reading an adapter from a PEFT folder or the hub. Raises WeightsError."""

from dataclasses import replace
from pathlib import Path

from engine_worker.checkpoints.access import explaining_denials
from engine_worker.checkpoints.files import confined, is_hub_snapshot, is_on_the_hub
from engine_worker.checkpoints.identity import unchanged
from engine_worker.checkpoints.lora import (
    TENSOR_FILE,
    Lora,
    most_tensor_bytes,
    parse_lora,
)
from engine_worker.checkpoints.lora_config import CONFIG_FILE, MOST_CONFIG_BYTES, parse_lora_config
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import NotFoundError, WeightsError
from tidegate.transfer.adapter_files import LoraFiles

_FILES = [CONFIG_FILE, TENSOR_FILE]


def read_lora(
    source: str,
    spec: CheckpointSpec,
    max_rank: int,
    root: Path | None = None,
    revision: str | None = None,
) -> Lora:
    """`root` is --weights-root. Raises NotFoundError if there is no adapter at `source`."""
    try:
        folder = _folder_of(source, root, revision)
        with unchanged(folder, _FILES):
            config = _read(confined(folder / CONFIG_FILE, root), MOST_CONFIG_BYTES)
            parse_lora_config(config)  # its refusals say more than that of a large file would
            limit = most_tensor_bytes(spec, max_rank)
            tensors = _read(confined(folder / TENSOR_FILE, root), limit)
            lora = parse_lora(LoraFiles(config, tensors), spec, max_rank)
        return replace(lora, commit=folder.name) if is_hub_snapshot(folder) else lora
    except (OSError, ValueError, RuntimeError) as error:
        raise WeightsError(f"can't read {source!r}: {error}") from error


def _folder_of(source: str, root: Path | None, revision: str | None) -> Path:
    if root:
        return confined(root / source, root)
    if not is_on_the_hub(source):
        return Path(source).expanduser()
    # The hub's client is slow to import, and a folder doesn't need it.
    from engine_worker.checkpoints.hub import download_current

    return download_current(source, _FILES, revision)


def _read(path: Path, limit: int) -> bytes:
    with explaining_denials():
        if not path.is_file():
            if path.with_suffix(".bin").exists():
                raise WeightsError(f"{path} is missing, and pickled adapters are never loaded")
            raise NotFoundError(f"there is no adapter in {path.parent}: it has no {path.name}")
        if path.stat().st_size > limit:
            raise WeightsError(
                f"{path} has more than the {limit} bytes that this model and --max-lora-rank allow"
            )
        return path.read_bytes()
