"""Finding and reading safetensors checkpoints. Nothing here can unpickle."""

import contextlib
import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from engine_worker.checkpoints.access import explaining_denials
from engine_worker.checkpoints.fused import Shapes, arrange_pieces
from engine_worker.checkpoints.identity import MODULE_TENSOR_FILES, unchanged
from engine_worker.checkpoints.json_files import ConfigError, parse_json, read_json
from engine_worker.checkpoints.naming import USUAL_NAMING, Naming
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.stored import StoredTensor, tensors_in
from engine_worker.checkpoints.tensor import IncomingTensor, NotFoundError, WeightsError
from engine_worker.checkpoints.tokenizer import PIPELINE_FILES, TEXT_FILES

log = logging.getLogger("tidegate.worker")

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ADAPTER_CONFIG = "adapter_config.json"
CONFIG_FILES = ["config.json", _ADAPTER_CONFIG]
# And whichever shards the index names.
TENSOR_FILES = ["model*.safetensors", _INDEX, *MODULE_TENSOR_FILES]
PROCESSOR_FILES = "*processor_config.json"
_LONGEST_NAME = 200
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(
    source: str, files: list[str], revision: str | None = None, *, current: bool = False
) -> Path:
    """The folder that `source` names. For a hub id, `files` are downloaded first.

    Unless the commit must be the `current` one, the cache will do when the hub fails.
    """
    if is_on_the_hub(source):
        folder = _download(source, files, revision, current=current)
    else:
        folder = Path(source).expanduser()
    # Before its tensors are downloaded, only a model's config tells it from an adapter.
    if _is_adapter(folder) and (_INDEX in files or not (folder / "config.json").exists()):
        raise _not_a_model(source, folder / _ADAPTER_CONFIG)
    return folder


def _is_adapter(folder: Path) -> bool:
    """A merged model may have been saved beside its adapter."""
    tensor_files = (path.name for path in folder.glob("*.safetensors"))
    has_model = any(not name.startswith("adapter_model") for name in tensor_files)
    return not has_model and any(folder.glob(_ADAPTER_CONFIG))


def _not_a_model(source: str, adapter_config: Path) -> WeightsError:
    config = {}
    with contextlib.suppress(ConfigError):
        config = read_json(adapter_config)
    base = config.get("base_model_name_or_path")
    of_base = f" for {str(base)[:_LONGEST_NAME]!r}" if base else ""
    problem = f"{source!r} is a PEFT adapter{of_base}, not a whole model"
    has_modules = adapter_config.with_name("modules.json").exists()
    if has_modules or config.get("task_type") in ("SEQ_CLS", "FEATURE_EXTRACTION"):
        return WeightsError(
            f"{problem}, and one that embeds or classifies takes no adapters; merge it into its "
            "base with PEFT's `merge_and_unload()`, save the whole model, and give that folder"
        )
    return WeightsError(
        f"{problem}; serve its base with "
        "--enable-lora and give it to `tidegate load`, or else merge it with "
        "`peft.AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload()"
        ".save_pretrained(FOLDER)`, save the tokenizer there too, and give that folder"
    )


def _download(model_id: str, files: list[str], revision: str | None, *, current: bool) -> Path:
    # The hub's client is slow to import, and a folder doesn't need it.
    from engine_worker.checkpoints.hub import download, download_current

    folder = (download_current if current else download)(model_id, files, revision)
    if _INDEX in files and (folder / _INDEX).exists() and not (folder / _SINGLE_FILE).exists():
        missing = [
            glob.escape(name)
            for name in _shard_names(folder / _INDEX)
            if name.endswith(".safetensors") and not (folder / name).exists()
        ]
        if missing:
            download(model_id, missing, revision=folder.name)
    return folder


def is_hub_snapshot(folder: Path) -> bool:
    """Whether this is where the hub's cache keeps one commit."""
    return folder.match("models--*/snapshots/*")


def is_on_the_hub(source: str) -> bool:
    """False for a folder. Raises WeightsError if it can be neither."""
    try:
        folder = Path(source).expanduser()
        with explaining_denials():
            if folder.is_dir():
                return False
    except (OSError, RuntimeError) as error:
        raise WeightsError(f"can't open {source!r}: {error}") from error
    if not _HUB_ID.fullmatch(source) or folder.exists():
        raise NotFoundError(f"{source!r} is not a folder")
    return True


def hub_commit(source: str, root: Path | None, revision: str | None) -> str | None:
    """The commit that `revision` of a hub id is at. None for a folder."""
    if root or not is_on_the_hub(source):
        if revision:
            raise WeightsError(f"{source!r} is a folder, so it has no revision {revision!r}")
        return None
    # The hub's cache keeps a commit's files in a folder of that name.
    return locate(source, CONFIG_FILES, revision, current=True).name


def fetch_checkpoint(source: str, root: Path | None, revision: str | None = None) -> Path:
    """The folder of a checkpoint that is to replace the model's tensors."""
    if not root:
        return locate(source, CONFIG_FILES + TEXT_FILES + TENSOR_FILES, revision)
    folder = confined(root / source, root)
    with explaining_denials():
        if not folder.is_dir():
            raise WeightsError(f"{source!r} is not a folder under --weights-root")
    if _is_adapter(folder):
        raise _not_a_model(source, confined(folder / _ADAPTER_CONFIG, root))
    return folder


def folder_to_write(path: str, root: Path | None) -> Path:
    """Where a checkpoint is saved. Later updates must be able to read it there."""
    if root:
        return confined(root / path, root).absolute()
    return Path(os.path.expanduser(path)).absolute()


@contextlib.contextmanager
def open_checkpoint(
    source: str, spec: CheckpointSpec, root: Path | None, *, committed: bool
) -> Iterator[list[IncomingTensor]]:
    """The tensors of a checkpoint that is to replace those of the model. Read them in the block.

    One that the fleet has `committed` already is needed whatever it says of text.
    """
    folder = fetch_checkpoint(source, root)
    with unchanged(folder):
        try:
            for pattern in PIPELINE_FILES:
                for path in folder.glob(pattern):
                    confined(path, root)
            if (folder / "config.json").exists():
                confined(folder / "config.json", root)
                spec.check_config(folder)
            if not committed and _may_read_text(folder, root):
                spec.check_text(folder)
            tensors = list_tensors(folder, spec, root)
        except OSError as error:
            raise WeightsError(f"can't read {folder}: {error}") from error
        yield tensors


def list_tensors(
    folder: Path, spec: CheckpointSpec, root: Path | None = None
) -> list[IncomingTensor]:
    """Only the headers are read so far. The tensors may be read in any order, on any threads."""
    stored = stored_tensors(folder, root)
    for module, subfolder in spec.module_folders.items():
        if (folder / subfolder).exists():
            own = stored_tensors(folder / subfolder, root)
            stored += [replace(each, name=f"{module}.{each.name}") for each in own]
    return [tensor.incoming() for tensor in in_layout(stored, spec.shapes, spec.naming)]


def in_layout(
    stored: Iterable[StoredTensor], shapes: Shapes, naming: Naming = USUAL_NAMING
) -> list[StoredTensor]:
    """Under the names that the model has in `shapes`. Reads no file. Raises WeightsError."""
    renamed = (replace(tensor, name=naming.rename(tensor.name)) for tensor in stored)
    used = (each for each in renamed if each.name in shapes or not naming.is_unused(each.name))
    tensors = list(arrange_pieces(used, shapes))
    missing = shapes.keys() - {tensor.name for tensor in tensors}
    if naming.head in shapes or missing != {naming.embedding}:
        return tensors
    # Of two tied tensors, safetensors' own `save_model` keeps the head and drops the embedding.
    return [
        replace(tensor, name=naming.embedding) if tensor.name == naming.head else tensor
        for tensor in tensors
    ]


def has_distinct_head(folder: Path, naming: Naming = USUAL_NAMING) -> bool:
    """For a config that says "tied": whether a head is stored that differs from the embedding.

    As in transformers, the tensors decide. Raises WeightsError.
    """
    stored = {naming.rename(tensor.name): tensor for tensor in stored_tensors(folder)}
    if naming.head not in stored or naming.embedding not in stored:
        return False
    head = _contents(stored[naming.head])
    embedding = _contents(stored[naming.embedding])
    if all(ours == theirs for ours, theirs in zip(head, embedding, strict=True)):
        return False
    log.warning(
        f"ignoring tie_word_embeddings, since {naming.head} differs from {naming.embedding}"
    )
    return True


def _contents(tensor: StoredTensor) -> Iterator[object]:
    """A tensor's type and shape, and then its bytes, a piece at a time."""
    yield tensor.dtype, tensor.shape
    yield from (piece.tobytes() for piece in tensor.pieces())


def stored_tensors(folder: Path, root: Path | None = None) -> list[StoredTensor]:
    paths = [confined(path, root) for path in tensor_files(folder, root)]
    return [tensor for path in paths for tensor in tensors_in(path)]


def tensor_files(folder: Path, root: Path | None = None) -> list[Path]:
    single_file = folder / _SINGLE_FILE
    index = folder / _INDEX
    if single_file.exists():
        _check_no_shards_beside(single_file, index, root)
        return [single_file]

    if index.exists():
        return _read_shard_index(index, root)

    files = sorted(path for path in folder.iterdir() if path.suffix == ".safetensors")
    if not files:
        raise WeightsError(
            f"{folder} has no .safetensors file; pickled checkpoints are never loaded"
        )
    return files


def _check_no_shards_beside(single_file: Path, index: Path, root: Path | None) -> None:
    """Shards that are saved over a single file leave it behind, and nothing says which is newer.

    A single file that is saved over shards leaves only their index, which is harmless.
    """
    shards = sorted(single_file.parent.glob("model-*-of-*.safetensors"))
    if index.exists():
        shards += _read_shard_index(index, root)
    for shard in shards:
        if shard != single_file and shard.exists():
            listed = f" with {index.name}" if index.exists() else ""
            raise WeightsError(
                f"{single_file.parent} holds two checkpoints: {single_file.name}, and shards "
                f"such as {shard.name}{listed}; remove the older one"
            )


def _read_shard_index(index: Path, root: Path | None) -> list[Path]:
    return [index.parent / name for name in _shard_names(confined(index, root))]


def _shard_names(index: Path) -> list[str]:
    try:
        contents = parse_json(index.read_bytes())
        return sorted(map(os.fspath, set(contents["weight_map"].values())))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise WeightsError(f"{index} is not a readable index of shards: {error!r}") from error


def _may_read_text(folder: Path, root: Path | None) -> bool:
    """Trainers often link to the base model's tokenizer, which may lie outside `root`."""
    return all(_is_within(path, root) for pattern in TEXT_FILES for path in folder.glob(pattern))


def _is_within(path: Path, root: Path | None) -> bool:
    return root is None or path.resolve().is_relative_to(root.resolve())


def confined(path: Path, root: Path | None) -> Path:
    """Return `path`, unless it leads out of `root` once its links are followed."""
    if not _is_within(path, root):
        raise WeightsError(f"{path} is outside --weights-root")
    return path
