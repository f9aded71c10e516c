"""What an update of a model that embeds or classifies must match, beside its tensors' shapes."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from engine_worker.checkpoints.config import ConfigError, read_raw_config, transformers_config
from engine_worker.checkpoints.pipeline import MODULES, Pipeline, read_pipeline
from engine_worker.checkpoints.pipeline_text import PipelineText, has_vocabulary, read_pipeline_text
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.checkpoints.text_differences import describe_text, differences

_ADVICE = "an update replaces tensors only, so start another fleet for this checkpoint"


def describe_pipeline(pipeline: Pipeline, config: Any) -> dict[str, object]:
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
        # A decoder's head reads the last token that is not this one.
        "pad_token_id": None if pipeline.modes else getattr(config, "pad_token_id", None),
        "prompts": card.prompts,
        "default_prompt_name": card.default_prompt,
        "include_prompt": card.include_prompt,
        "truncate_dim": card.default_dimensions,
        "use of the chat template": card.uses_chat_template,
    }


@dataclass(frozen=True, slots=True, kw_only=True)
class PipelineSpec(CheckpointSpec):
    pipeline: Pipeline
    pipeline_text: PipelineText
    parsed_config: Any  # transformers' reading of `config`

    def check_config(self, folder: Path) -> None:
        CheckpointSpec.check_config(self, folder)
        # A trainer that holds only the transformer saves none of the other modules' files.
        has_modules = (folder / MODULES).exists()
        if self.pipeline.modes and not has_modules:
            return
        try:
            config = transformers_config(read_raw_config(folder))
            theirs = describe_pipeline(read_pipeline(folder, config), config)
        except ConfigError as error:
            raise WeightsError(str(error)) from error
        ours = describe_pipeline(self.pipeline, self.parsed_config)
        # Training on one label writes "regression" into a config, which decides its activation.
        compares_activation = has_modules or self.pipeline.card.dimensions > 1
        in_config = ["task", "labels", "pad_token_id", *["activation"] * compares_activation]
        for name in ours if has_modules else in_config:
            if theirs[name] != ours[name]:
                raise WeightsError(
                    f"{folder} has {name} {theirs[name]}, but the model has {ours[name]}; {_ADVICE}"
                )

    def check_text(self, folder: Path) -> None:
        if not has_vocabulary(folder):
            return
        try:
            lowercases = self.pipeline.lowercases
            if (folder / MODULES).exists():
                lowercases = read_pipeline(folder, self.parsed_config).lowercases
            update = read_pipeline_text(folder, self.parsed_config, lowercases=lowercases)
        except ConfigError as error:
            raise WeightsError(str(error)) from error
        if update.description != self.pipeline_text.description:
            raise WeightsError(f"{folder} has a tokenizer that gives other ids; {_ADVICE}")
        files = update.settings.files
        theirs, ours = (describe_text(each, [], {}) for each in (files, self.text.files))
        if files.chat_templates and (difference := differences(theirs, ours)):
            raise WeightsError(f"{folder} has {difference}; {_ADVICE}")
