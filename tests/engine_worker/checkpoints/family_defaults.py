"""Writes engine_worker/checkpoints/family_defaults.json from the installed transformers."""

import dataclasses
import inspect
import json
import re

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from engine_worker.checkpoints.raw_config import (
    FAMILIES_FILE,
    INCIDENTAL_KEYS,
    OPTIONAL_KEYS,
    OUTER_ROPE_KEYS,
)

HANDLED_ELSEWHERE = INCIDENTAL_KEYS | OPTIONAL_KEYS | OUTER_ROPE_KEYS.keys()
HANDLED_ELSEWHERE |= {"model_type", "rope_parameters", "rope_scaling", "rope_local_base_freq"}
# How a config's class takes in a key of an older format.
OLDER_KEY = re.compile(r'kwargs\.(?:pop|get)\(\s*"(\w+)"')


def default_configs():
    """Of each causal language model, and of each section within one."""
    configs = {}
    pending = []
    for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            pending.append(CONFIG_MAPPING[name]())
        except StrictDataclassError:
            continue  # its defaults alone describe no model
    for config in pending:
        if config.model_type and config.model_type not in configs:
            configs[config.model_type] = config
            pending += sections_of(config).values()
    return configs


def sections_of(config):
    values = {name: getattr(config, name, None) for name in config.sub_configs}
    return {name: value for name, value in values.items() if isinstance(value, PreTrainedConfig)}


def describe(config):
    declared = {field.name: field.default for field in dataclasses.fields(config)}
    aliases = {}
    for alias, name in config.attribute_map.items():
        if alias in declared and name not in declared:
            alias, name = name, alias
        aliases[alias] = name
    saved = json.loads(config.to_json_string())
    saved = {aliases.get(name, name): value for name, value in saved.items()}
    sections = {name: section.model_type for name, section in sections_of(config).items()}
    sections = {name: family for name, family in sections.items() if family}

    defaults = {name: {} for name in sections}
    derived = set(OLDER_KEY.findall(inspect.getsource(type(config)))) - declared.keys()
    for name in saved.keys() - sections.keys() - HANDLED_ELSEWHERE:
        default = declared.get(name)
        is_plain = isinstance(default, bool | int | float | str)
        if is_plain and saved[name] not in (default, None):  # such as "auto" or -1
            derived.add(name)
        elif is_plain:
            defaults[name] = default
        elif saved[name] is None or (name in declared and default is not None):
            defaults[name] = saved[name]
        else:
            derived.add(name)

    rope = saved.get("rope_parameters") or {}
    kinds = [kind for kind, value in rope.items() if value is None or isinstance(value, dict)]
    derived |= {f"rope_parameters.{kind}" for kind in kinds if kind != "full_attention"}
    entry = {
        "defaults": {name: value for name, value in defaults.items() if name[0] != "_"},
        "derived": sorted(derived - HANDLED_ELSEWHERE),
        "aliases": aliases,
        "rope": rope.get("full_attention") if kinds else rope,
        "sections": sections,
    }
    return {name: value for name, value in entry.items() if value}


def write_table():
    lines = [
        f"{json.dumps(name)}:{json.dumps(describe(config), sort_keys=True, separators=(',', ':'))}"
        for name, config in sorted(default_configs().items())
    ]
    FAMILIES_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_table()
