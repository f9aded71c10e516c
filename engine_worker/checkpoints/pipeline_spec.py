"""What an update of a model that embeds or classifies must match, beside its tensors' shapes."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from engine_worker.checkpoints.config import ConfigError, read_raw_config, transformers_config
from engine_worker.checkpoints.pipeline import MODULES, Pipeline, read_pipeline
from engine_worker.checkpoints.pipeline_text import PipelineText, has_vocabulary, read_pipeline_text
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.checkpoints.text_differences import describe_text, differences
from engine_worker.checkpoints.tokenizer import TEXT_FILES, VOCABULARY_FILES

_ADVICE = "an update replaces tensors only, so start another fleet for this checkpoint"


def describe_pipeline(pipeline: Pipeline) -> dict[str, object]:
    """All that decides its answers, beside the transformer and the tokenizer.

    The model's digest covers this, so what goes in must never change.
    """
    card = pipeline.card
    return {
        "task": card.task,
        "pooling": list(pipeline.modes),
        "modules after the pooling": [
            [name, type(layer).__name__, *asdict(layer).values()]
            for name, layer in pipeline.layers.items()
        ],
        "labels": card.labels,
        "activation": card.activation,
        "pad_token_id": pipeline.pad_token,
        "prompts": {name: text for name, text in card.prompts.items() if text},
        "default_prompt_name": card.default_prompt,
        "include_prompt": card.include_prompt,
        "truncate_dim": card.default_dimensions,
        "use of the chat template": card.uses_chat_template,
    }


@dataclass(frozen=True, slots=True, kw_only=True)
class PipelineSpec(CheckpointSpec):
    pipeline: Pipeline
    pipeline_text: PipelineText
    raw_config: dict[str, Any]
    # Hashes of folders' text files. A large tokenizer takes seconds to read, with the GIL held.
    _accepted_texts: set[bytes] = field(default_factory=set)

    def check_config(self, folder: Path) -> None:
        CheckpointSpec.check_config(self, folder)
        with _as_weights_error():
            self._check_pipeline(folder, read_raw_config(folder))

    def check_text(self, folder: Path) -> None:
        with _as_weights_error():
            lowercases = self.pipeline.lowercases
            if (folder / MODULES).exists():
                lowercases = read_pipeline(folder, self.raw_config).lowercases
                if not (folder / "config.json").exists():
                    self._check_pipeline(folder, self.raw_config)
            files_hash = _hash_of_text_files(folder)
            if has_vocabulary(folder) and files_hash not in self._accepted_texts:
                self._check_tokenizer(folder, lowercases)
                self._accepted_texts.add(files_hash)

    def _check_pipeline(self, folder: Path, raw: dict[str, Any]) -> None:
        # A trainer that holds only the transformer saves none of the other modules' files.
        has_modules = (folder / MODULES).exists()
        if self.pipeline.modes and not has_modules:
            return
        theirs = describe_pipeline(read_pipeline(folder, raw))
        ours = describe_pipeline(self.pipeline)
        in_config = ["task", "labels", "pad_token_id"]
        # Training on one label writes "regression" into a config, which means no other model.
        if self.pipeline.card.dimensions > 1:
            in_config.append("activation")
        for name in ours if has_modules else in_config:
            if theirs[name] != ours[name]:
                raise WeightsError(
                    f"{folder} has {name} {theirs[name]}, but the model has {ours[name]}; {_ADVICE}"
                )

    def _check_tokenizer(self, folder: Path, lowercases: bool) -> None:
        config = transformers_config(self.raw_config)
        update = read_pipeline_text(folder, config, lowercases=lowercases)
        if update.description != self.pipeline_text.description:
            raise WeightsError(f"{folder} has a tokenizer that gives other ids; {_ADVICE}")
        files = update.settings.files
        theirs, ours = (describe_text(each, [], {}) for each in (files, self.text.files))
        if files.chat_templates and (difference := differences(theirs, ours)):
            raise WeightsError(f"{folder} has {difference}; {_ADVICE}")


@contextlib.contextmanager
def _as_weights_error() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise WeightsError(str(error)) from error


def _hash_of_text_files(folder: Path) -> bytes:
    paths = {path for pattern in TEXT_FILES + VOCABULARY_FILES for path in folder.glob(pattern)}
    digest = xxhash.xxh3_128()
    for path in sorted(paths):
        digest.update(path.name.encode() + xxhash.xxh3_128_digest(path.read_bytes()))
    return digest.digest()
