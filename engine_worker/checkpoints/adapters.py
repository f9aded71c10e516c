"""Telling an adapter from a model, so that whoever gives one hears what to do."""

import contextlib
from pathlib import Path

from engine_worker.checkpoints.json_files import ConfigError, read_json
from engine_worker.checkpoints.tensor import WeightsError

ADAPTER_CONFIG = "adapter_config.json"
_LONGEST_NAME = 200


def is_adapter(folder: Path) -> bool:
    """A merged model may have been saved beside its adapter."""
    tensor_files = (path.name for path in folder.glob("*.safetensors"))
    has_model = any(not name.startswith("adapter_model") for name in tensor_files)
    return not has_model and any(folder.glob(ADAPTER_CONFIG))


def not_a_model(source: str, adapter_config: Path) -> WeightsError:
    base = None
    with contextlib.suppress(ConfigError):
        base = read_json(adapter_config).get("base_model_name_or_path")
    of_base = f" for {str(base)[:_LONGEST_NAME]!r}" if base else ""
    return WeightsError(
        f"{source!r} is a PEFT adapter{of_base}, not a whole model; merge it with "
        "`peft.AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload()"
        ".save_pretrained(FOLDER)`, save the tokenizer there too, and give that folder"
    )


def is_adapter_tensor(name: str) -> bool:
    return name.startswith("base_model.model.") or ".lora_" in name
