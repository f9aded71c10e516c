"""A checkpoint's config.json, reduced to what decides the arithmetic. No torch here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine_worker.checkpoints.json_files import ConfigError as ConfigError
from engine_worker.checkpoints.json_files import NotNativeError, read_json
from engine_worker.checkpoints.rope import TRAINED_LENGTH, parse_rope, stated_rope

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# Mistral with a window in only some of its layers, which transformers takes for a family.
MINISTRAL = "ministral"
# What transformers assumes where a config is silent.
_DEFAULT_POSITIONS = {
    "llama": 2048,
    "mistral": 131072,
    MINISTRAL: 131072,
    "qwen2": 32768,
    "qwen3": 32768,
}
WRONG_VALUE_ERRORS = (ValueError, TypeError, AttributeError, ZeroDivisionError)
EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"
FINAL_NORM = "model.norm.weight"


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
    rope_scaling: dict[str, Any]  # with its "rope_type"; empty for plain RoPE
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
    """The config.json of any architecture. Raises ConfigError."""
    return read_json(folder / "config.json")


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    try:
        return parse_config(read_json(path))
    except KeyError as error:
        raise ConfigError(f"{path} lacks {error}") from error
    except WRONG_VALUE_ERRORS as error:
        raise ConfigError(f"can't read {path}: {error}") from error


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    return parse_literally(as_transformers_reads(raw))


def as_transformers_reads(raw: dict[str, Any]) -> dict[str, Any]:
    """A copy of a config of any family, with one spelling for what has several."""
    config = dict(raw)
    family = config.get("model_type")
    if family in _DEFAULT_POSITIONS:
        config.setdefault("max_position_embeddings", _DEFAULT_POSITIONS[family])
    if family == "mistral" and "layer_types" in config:
        config["model_type"] = MINISTRAL
    if config.get("architectures"):
        config["architectures"] = [_plain_architecture(name) for name in config["architectures"]]
    if config.get("hidden_act") == "swish":
        config["hidden_act"] = "silu"

    rope = stated_rope(config)
    rope_type = rope.get("rope_type", rope.get("type"))
    if rope_type in ("llama3", "yarn", "longrope") and config.get(TRAINED_LENGTH):
        stated_length = rope.get(TRAINED_LENGTH, config.get("max_position_embeddings"))
        if stated_length != config[TRAINED_LENGTH]:
            config["rope_scaling"] = rope | {TRAINED_LENGTH: config[TRAINED_LENGTH]}
    return config


def _plain_architecture(name: str) -> str:
    # FSDP2 renames the class of a model that it shards, and the first Llamas said "LLaMA".
    name = name.removeprefix("FSDP").replace("LLaMA", "Llama")
    return ARCHITECTURES["mistral"] if name == "MinistralForCausalLM" else name


def parse_literally(raw: dict[str, Any]) -> ModelConfig:
    """The sidecar's digest covers the result, so a new spelling belongs in the function above."""
    _check_supported(raw)
    family = raw["model_type"]
    heads = int(raw["num_attention_heads"])
    rope_theta, rope_scaling = parse_rope(raw)
    attention_bias = family in ("llama", "qwen3") and bool(raw.get("attention_bias"))
    return ModelConfig(
        vocab_size=int(raw["vocab_size"]),
        hidden_size=int(raw["hidden_size"]),
        intermediate_size=int(raw["intermediate_size"]),
        num_hidden_layers=int(raw["num_hidden_layers"]),
        num_attention_heads=heads,
        num_key_value_heads=int(raw.get("num_key_value_heads") or heads),
        head_dim=_parse_head_dim(raw, heads),
        rms_norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
        max_position_embeddings=int(raw["max_position_embeddings"]),
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        sliding_windows=_parse_sliding_windows(raw),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(raw.get("mlp_bias")),
        qk_norm=family == "qwen3",
        tie_word_embeddings=bool(raw.get("tie_word_embeddings")),
    )


def _check_supported(raw: dict[str, Any]) -> None:
    family = raw.get("model_type", "")
    if family == MINISTRAL:
        family = "mistral"
    architectures = raw.get("architectures") or [ARCHITECTURES.get(family, family)]
    architecture = architectures[0]
    if architecture != ARCHITECTURES.get(family):
        supported = ", ".join(ARCHITECTURES.values())
        raise NotNativeError(
            f"the architecture {architecture!r} is not supported; these are: {supported}"
        )
    if raw.get("quantization_config"):
        raise NotNativeError("quantised checkpoints are not supported")
    if raw.get("hidden_act", "silu") != "silu":
        raise NotNativeError(f"the activation {raw['hidden_act']!r} is not supported")


def _parse_head_dim(raw: dict[str, Any], heads: int) -> int:
    if raw.get("head_dim"):
        return int(raw["head_dim"])
    if raw["model_type"] == "qwen3":
        return 128
    return int(raw["hidden_size"] // heads)


def _parse_sliding_windows(raw: dict[str, Any]) -> tuple[int | None, ...]:
    layers = range(raw["num_hidden_layers"])
    window = raw.get("sliding_window", 4096)
    layer_types = raw.get("layer_types")
    family = raw["model_type"]
    if family == "mistral" or (family == MINISTRAL and not layer_types):
        return tuple(window for _ in layers)
    if family == "llama" or not (family == MINISTRAL or raw.get("use_sliding_window")):
        return tuple(None for _ in layers)

    if layer_types:
        if len(layer_types) != len(layers):
            raise ConfigError(
                f"layer_types has {len(layer_types)} entries for {len(layers)} layers"
            )
        return tuple(window if kind == "sliding_attention" else None for kind in layer_types)
    first_sliding_layer = raw.get("max_window_layers", 28)
    return tuple(window if layer >= first_sliding_layer else None for layer in layers)
