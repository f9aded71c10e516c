"""A checkpoint's config.json as transformers reads it, and what native model code needs of that."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine_worker.checkpoints.json_files import ConfigError as ConfigError
from engine_worker.checkpoints.json_files import read_json
from engine_worker.checkpoints.library import import_transformers, one_line

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# The families that native code covers.
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"
FINAL_NORM = "model.norm.weight"
TRAINED_LENGTH = "original_max_position_embeddings"
# The first three could name code to download, and the others change what a forward pass returns.
_WITHHELD_KEYS = {
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
}
# transformers would fill these in from the family's first model, and the tensors get the blame.
_REQUIRED_KEYS = (
    "num_attention_heads",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
)
# The other keys that decide what native code computes, beside those of RoPE and the windows.
_OPTIONAL_TYPES = {
    "num_key_value_heads": int,
    "head_dim": int,
    "max_position_embeddings": int,
    "rms_norm_eps": float,
    "attention_bias": bool,
    "mlp_bias": bool,
    "tie_word_embeddings": bool,
}
_ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta", TRAINED_LENGTH)
_WINDOW_KEYS = ("use_sliding_window", "max_window_layers", "layer_types")
# The types of RoPE that native code computes, and the numbers that each needs.
_ROPE_NUMBERS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
}


class NotNativeError(ConfigError):
    """The config may be sound, but Tidegate's own model code doesn't cover it."""


@dataclass(frozen=True, slots=True)
class ModelConfig:
    """Two checkpoints with equal configs compute the same function of their tensors."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    max_position_embeddings: int
    rope_theta: float
    rope_scaling: dict[str, Any]  # transformers' `rope_parameters`; empty for plain RoPE
    sliding_windows: tuple[int | None, ...]  # per layer
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tie_word_embeddings: bool

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of a complete checkpoint. Tied embeddings need no `lm_head`."""
        shapes: dict[str, tuple[int, ...]] = {
            EMBEDDING: (self.vocab_size, self.hidden_size),
            FINAL_NORM: (self.hidden_size,),
        }
        layer_shapes = self._layer_shapes()
        for layer in range(self.num_hidden_layers):
            for name, shape in layer_shapes.items():
                shapes[f"model.layers.{layer}.{name}"] = shape
        if not self.tie_word_embeddings:
            shapes[LM_HEAD] = (self.vocab_size, self.hidden_size)
        return shapes

    def _layer_shapes(self) -> dict[str, tuple[int, ...]]:
        hidden = self.hidden_size
        intermediate = self.intermediate_size
        query_size = self.num_attention_heads * self.head_dim
        kv_size = self.num_key_value_heads * self.head_dim
        projections = {
            "self_attn.q_proj": (query_size, hidden, self.qkv_bias),
            "self_attn.k_proj": (kv_size, hidden, self.qkv_bias),
            "self_attn.v_proj": (kv_size, hidden, self.qkv_bias),
            "self_attn.o_proj": (hidden, query_size, self.output_bias),
            "mlp.gate_proj": (intermediate, hidden, self.mlp_bias),
            "mlp.up_proj": (intermediate, hidden, self.mlp_bias),
            "mlp.down_proj": (hidden, intermediate, self.mlp_bias),
        }

        shapes: dict[str, tuple[int, ...]] = {}
        for name, (rows, columns, has_bias) in projections.items():
            shapes[f"{name}.weight"] = (rows, columns)
            if has_bias:
                shapes[f"{name}.bias"] = (rows,)
        shapes["input_layernorm.weight"] = (hidden,)
        shapes["post_attention_layernorm.weight"] = (hidden,)
        if self.qk_norm:
            shapes["self_attn.q_norm.weight"] = (self.head_dim,)
            shapes["self_attn.k_norm.weight"] = (self.head_dim,)
        return shapes


def read_raw_config(folder: Path) -> dict[str, Any]:
    """The config.json of any architecture, as it is written. Raises ConfigError."""
    return read_json(folder / "config.json")


def read_config(folder: Path) -> ModelConfig:
    """Raises ConfigError, which is a NotNativeError for a model that other code may run."""
    return parse_config(read_raw_config(folder))


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    """As `read_config`."""
    try:
        _check_native(raw)
        return _native_config(_native_keys(raw))
    except (ValueError, TypeError, AttributeError, LookupError, ZeroDivisionError) as error:
        raise ConfigError(f"can't read config.json: {error}") from error


def transformers_config(raw: dict[str, Any]) -> "PreTrainedConfig":
    """As `AutoConfig` gives it, but a checkpoint's own code is never run. Raises ConfigError."""
    classes = import_transformers().CONFIG_MAPPING
    try:
        return classes[family_of(raw)].from_dict(without_withheld_keys(raw))
    except Exception as error:  # each family's class checks its values in its own way
        raise ConfigError(f"transformers can't read config.json ({one_line(error)})") from error


def without_withheld_keys(value: Any) -> Any:
    """A deep copy of a config, with Infinity and NaN as floats."""
    if isinstance(value, list):
        return [without_withheld_keys(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "__float__" in value:
        return float(value["__float__"])
    return {
        name: without_withheld_keys(inner)
        for name, inner in value.items()
        if name not in _WITHHELD_KEYS and not name.startswith("_")
    }


def family_of(raw: dict[str, Any]) -> Any:
    """`AutoConfig` takes a Mistral that lists its layers' types for a family of its own."""
    family = raw.get("model_type")
    return "ministral" if family == "mistral" and "layer_types" in raw else family


def architecture_of(raw: dict[str, Any]) -> str | None:
    """The class that the config names, in its usual spelling."""
    if not raw.get("architectures"):
        return None
    # FSDP2 renames the class of a model that it shards, and the first Llamas said "LLaMA".
    name: str = raw["architectures"][0].removeprefix("FSDP").replace("LLaMA", "Llama")
    return ARCHITECTURES["mistral"] if name == "MinistralForCausalLM" else name


def stated_rope(raw: dict[str, Any]) -> dict[str, Any]:
    """A copy of the config's section on RoPE, in either name, with its "rope_type"."""
    section = dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    section.setdefault("rope_type", section.pop("type", "default"))
    return section


def longest_context(rope: dict[str, Any], positions: int) -> int:
    """How far a model reaches whose `max_position_embeddings` is `positions`."""
    # llama3's factor slows only some frequencies, and `positions` is the stretched length already.
    if rope.get("rope_type") not in ("linear", "yarn"):
        return positions
    # Some configs state the length before stretching, and others the one after it.
    trained = rope.get(TRAINED_LENGTH) or positions
    factor = rope.get("factor") or 1
    return max(positions, int(trained * factor))


def untied(raw: dict[str, Any]) -> dict[str, Any]:
    """The config of the same model with an output head of its own."""
    raw = raw | {"tie_word_embeddings": False}
    if raw.get("text_config"):  # some multimodal families let it overrule the outer config
        raw["text_config"] = untied(raw["text_config"])
    return raw


def _check_native(raw: dict[str, Any]) -> None:
    family = raw.get("model_type", "")
    expected = ARCHITECTURES.get("mistral" if family == "ministral" else family)
    architecture = architecture_of(raw) or expected or family
    if expected is None or architecture != expected:
        supported = ", ".join(ARCHITECTURES.values())
        raise NotNativeError(
            f"the architecture {architecture!r} is not supported; these are: {supported}"
        )
    if raw.get("quantization_config"):
        raise NotNativeError("quantised checkpoints are not supported")
    if raw.get("per_layer_config"):
        raise NotNativeError("per_layer_config is not supported")
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise NotNativeError(f"the activation {raw['hidden_act']!r} is not supported")

    rope = stated_rope(raw)
    rope_type = rope["rope_type"]
    if rope_type not in _ROPE_NUMBERS:
        supported = ", ".join(_ROPE_NUMBERS)
        raise NotNativeError(f"RoPE scaling {rope_type!r} is not supported; these are: {supported}")
    for name in _ROPE_NUMBERS[rope_type]:
        if not isinstance(rope.get(name), int | float):
            raise ConfigError(f"RoPE scaling {rope_type!r} needs a number for {name}")
    for name in _REQUIRED_KEYS:
        if raw.get(name) is None:
            raise ConfigError(f"config.json lacks {name!r}")


def _native_keys(raw: dict[str, Any]) -> dict[str, Any]:
    """transformers refuses nulls, 4096.0 for 4096, and odd values that decide nothing."""
    types = dict.fromkeys(_REQUIRED_KEYS, int) | _OPTIONAL_TYPES
    names = [*types, *_ROPE_KEYS, *_WINDOW_KEYS]
    stated = {name: raw[name] for name in names if raw.get(name) is not None}
    for name in types.keys() & stated.keys():
        with contextlib.suppress(ValueError, TypeError):  # transformers' error names the key
            stated[name] = types[name](stated[name])
    if "sliding_window" in raw:  # whose default is not null
        stated["sliding_window"] = raw["sliding_window"]
    stated["model_type"] = family_of(raw)
    is_windowed_qwen = stated["model_type"].startswith("qwen") and raw.get("use_sliding_window")
    if not (is_windowed_qwen or stated["model_type"] == "ministral"):
        stated.pop("layer_types", None)
    if not stated.get("num_key_value_heads"):
        stated["num_key_value_heads"] = stated["num_attention_heads"]
    if stated_rope(raw)["rope_type"] == "yarn":
        stated["rope_scaling"] = {"factor": None} | stated_rope(raw)  # the lengths then give it
    return stated


def _native_config(stated: dict[str, Any]) -> ModelConfig:
    width = stated["hidden_size"]
    if stated.get("head_dim") and isinstance(width, int):
        # transformers wants a Llama's heads to divide its width, even if `head_dim` is stated.
        stated = stated | {"hidden_size": stated["num_attention_heads"]}
    config = transformers_config(stated)
    family = config.model_type
    config.standardize_rope_params()  # only now does it see a trained length beside the section
    rope = dict(config.rope_parameters)
    rope_theta = float(rope.pop("rope_theta"))
    heads = config.num_attention_heads
    # A config has an attribute for any key in its file, even one that its family never reads.
    window = None if family == "llama" else config.sliding_window
    layer_types = getattr(config, "layer_types", ["sliding_attention"] * config.num_hidden_layers)
    windows = [window if kind == "sliding_attention" else None for kind in layer_types]
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=width,
        intermediate_size=config.intermediate_size,
        num_hidden_layers=config.num_hidden_layers,
        num_attention_heads=heads,
        num_key_value_heads=config.num_key_value_heads,
        head_dim=int(getattr(config, "head_dim", None) or width // heads),
        rms_norm_eps=config.rms_norm_eps,
        max_position_embeddings=config.max_position_embeddings,
        rope_theta=rope_theta,
        rope_scaling={} if rope["rope_type"] == "default" else rope,
        sliding_windows=tuple(windows),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family == "qwen3",
        tie_word_embeddings=config.tie_word_embeddings,
    )
