"""What PEFT's adapter_config.json says about an adapter's maths. Raises WeightsError."""

import json
import math
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine_worker.checkpoints.json_files import parse_json
from engine_worker.checkpoints.tensor import WeightsError

CONFIG_FILE = "adapter_config.json"
MOST_CONFIG_BYTES = 4 << 20
_LONGEST_QUOTE = 200
_MATCHING_SECONDS = 5

_READ = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
_WITHOUT_EFFECT = {
    # These describe the adapter.
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"),
    # These choose modules, and the tensors show which were chosen.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # PEFT overrules this by the kind of each module. A and B have the same shapes either way.
    "fan_in_fan_out",
    # These act only during training.
    *("inference_mode", "lora_dropout", "runtime_config", "velora_config"),
    # These act only together with a value or a tensor that is refused.
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying"),
}
# Any other field must be off: null, false or empty.
_SERVED_VALUES: dict[str, tuple[object, ...]] = {
    "bias": ("none",),
    # The other ways to initialise an adapter change the base model's weights too.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_OFF: tuple[object, ...] = (None, False, [], {})

# For each module, the first pattern that matches the end of its name, as PEFT finds it.
_MATCHER = """
import json, re, signal, sys
seconds, patterns, modules = json.load(sys.stdin)
signal.setitimer(signal.ITIMER_PROF, seconds)  # processor time, so a busy host refuses nothing
try:
    compiled = {each: re.compile(rf"(.*\\.)?({each})$") for each in patterns}
except Exception as error:
    sys.exit(str(error))
firsts = [next((key for key in patterns if compiled[key].match(name)), name) for name in modules]
json.dump(firsts, sys.stdout)
"""


class Scaling(NamedTuple):
    rank: int
    scale: float


@dataclass(frozen=True, slots=True)
class LoraConfig:
    rank: int
    alpha: float
    use_rslora: bool
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]

    def scalings(self, modules: list[str]) -> list[Scaling]:
        """For each of `modules`, which are named as in the trainer's model."""
        ranks = _look_up("rank_pattern", self.rank_pattern, modules, self.rank)
        alphas = _look_up("alpha_pattern", self.alpha_pattern, modules, self.alpha)
        return [
            Scaling(rank, alpha / (math.sqrt(rank) if self.use_rslora else rank))
            for rank, alpha in zip(ranks, alphas, strict=True)
        ]


def parse_lora_config(data: bytes) -> LoraConfig:
    fields = _fields_of(data)
    if fields.get("peft_type", "LORA") != "LORA":
        raise _refusal("peft_type", fields["peft_type"], "only LORA is served")
    for name, value in fields.items():
        if name in _READ or name in _WITHOUT_EFFECT:
            continue
        if value not in (*_OFF, *_SERVED_VALUES.get(name, ())):
            advice = "that is not served; merge the adapter, and send the whole model"
            raise _refusal(name, value, advice)

    use_rslora = fields.get("use_rslora")
    if use_rslora not in (None, False, True):
        raise _refusal("use_rslora", use_rslora, "expected true or false")
    ranks = _patterns("rank_pattern", fields)
    alphas = _patterns("alpha_pattern", fields)
    return LoraConfig(
        rank=_rank("r", fields.get("r", 8)),
        alpha=_alpha("lora_alpha", fields.get("lora_alpha", 8)),
        use_rslora=bool(use_rslora),
        rank_pattern={key: _rank("rank_pattern", value) for key, value in ranks.items()},
        alpha_pattern={key: _alpha("alpha_pattern", value) for key, value in alphas.items()},
    )


def _fields_of(data: bytes) -> dict[str, Any]:
    if len(data) > MOST_CONFIG_BYTES:
        raise WeightsError(f"{CONFIG_FILE} has more than {MOST_CONFIG_BYTES} bytes")
    try:
        fields = parse_json(data)
    except (ValueError, RecursionError) as error:
        raise WeightsError(f"can't read {CONFIG_FILE}: {error}") from error
    if not isinstance(fields, dict):
        raise WeightsError(f"can't read {CONFIG_FILE}: it holds no JSON object")
    return fields


def _patterns(field: str, fields: dict[str, Any]) -> dict[str, Any]:
    patterns = fields.get(field) or {}
    if not isinstance(patterns, dict):
        raise _refusal(field, patterns, "expected an object")
    return patterns


def _rank(field: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise _refusal(field, value, "expected a whole number of at least 1")
    return value


def _alpha(field: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise _refusal(field, value, "expected a finite number")
    return value


def _refusal(field: str, value: object, reason: str) -> WeightsError:
    quoted = f"{field} {json.dumps(value)}"[:_LONGEST_QUOTE]
    return WeightsError(f"{CONFIG_FILE} has {quoted}: {reason}")


def _look_up(field: str, values: Mapping[str, Any], modules: list[str], default: Any) -> list[Any]:
    """A regular expression can take for ever, and only a process can be stopped in one."""
    if not values:
        return [default] * len(modules)
    question = json.dumps([_MATCHING_SECONDS, list(values), modules])
    command = [sys.executable, "-I", "-S", "-W", "ignore", "-c", _MATCHER]
    done = subprocess.run(command, input=question, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = done.stderr.strip() or f"matching takes more than {_MATCHING_SECONDS} s"
        raise WeightsError(f"{CONFIG_FILE} has an unusable {field}: {cause[-_LONGEST_QUOTE:]}")
    return [values.get(key, default) for key in json.loads(done.stdout)]
