"""A checkpoint's config.json, reduced to what decides the arithmetic. No torch here."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"
FINAL_NORM = "model.norm.weight"


class ConfigError(Exception):
    """The config is unreadable, or describes a model that Tidegate can't run."""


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
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = (
            self.num_attention_heads * self.head_dim,
            self.num_key_value_heads * self.head_dim,
        )
        projections = {
            "self_attn.q_proj": (queries, hidden, self.qkv_bias),
            "self_attn.k_proj": (keys, hidden, self.qkv_bias),
            "self_attn.v_proj": (keys, hidden, self.qkv_bias),
            "self_attn.o_proj": (hidden, queries, self.output_bias),
            "mlp.gate_proj": (inner, hidden, self.mlp_bias),
            "mlp.up_proj": (inner, hidden, self.mlp_bias),
            "mlp.down_proj": (hidden, inner, self.mlp_bias),
        }
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        if self.qk_norm:
            norms |= {"self_attn.q_norm": self.head_dim, "self_attn.k_norm": self.head_dim}
        shapes: dict[str, tuple[int, ...]] = {
            EMBEDDING: (self.vocab_size, hidden),
            FINAL_NORM: (hidden,),
        }
        for layer in range(self.num_hidden_layers):
            for name, (rows, columns, bias) in projections.items():
                shapes[f"model.layers.{layer}.{name}.weight"] = (rows, columns)
                if bias:
                    shapes[f"model.layers.{layer}.{name}.bias"] = (rows,)
            for name, size in norms.items():
                shapes[f"model.layers.{layer}.{name}.weight"] = (size,)
        if not self.tie_word_embeddings:
            shapes[LM_HEAD] = (self.vocab_size, hidden)
        return shapes


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    try:
        return parse_config(json.loads(path.read_bytes()))
    except KeyError as error:
        raise ConfigError(f"{path} lacks {error}") from error
    except (OSError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ConfigError(f"can't read {path}: {error}") from error


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    family = raw.get("model_type", "")
    architecture = (raw.get("architectures") or [ARCHITECTURES.get(family, family)])[0]
    if architecture != ARCHITECTURES.get(family):
        supported = ", ".join(ARCHITECTURES.values())
        raise ConfigError(
            f"the architecture {architecture!r} is not supported; these are: {supported}"
        )
    if raw.get("quantization_config"):
        raise ConfigError("quantised checkpoints are not supported")
    if raw.get("hidden_act", "silu") != "silu":
        raise ConfigError(f"the activation {raw['hidden_act']!r} is not supported")
    heads = int(raw["num_attention_heads"])
    theta, scaling = _rope(raw)
    attention_bias = family in ("llama", "qwen3") and bool(raw.get("attention_bias"))
    return ModelConfig(
        vocab_size=int(raw["vocab_size"]),
        hidden_size=int(raw["hidden_size"]),
        intermediate_size=int(raw["intermediate_size"]),
        num_hidden_layers=int(raw["num_hidden_layers"]),
        num_attention_heads=heads,
        num_key_value_heads=int(raw.get("num_key_value_heads") or heads),
        head_dim=int(
            raw.get("head_dim") or (128 if family == "qwen3" else raw["hidden_size"] // heads)
        ),
        rms_norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
        max_position_embeddings=int(raw["max_position_embeddings"]),
        rope_theta=theta,
        rope_scaling=scaling,
        sliding_windows=_sliding_windows(raw),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(raw.get("mlp_bias")),
        qk_norm=family == "qwen3",
        tie_word_embeddings=bool(raw.get("tie_word_embeddings")),
    )


def _rope(raw: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    # transformers 5 writes `rope_parameters`, with the base inside; 4 wrote `rope_scaling` beside it.
    scaling = dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    theta = float(scaling.pop("rope_theta", raw.get("rope_theta", 10_000)))
    kind = scaling.setdefault("rope_type", scaling.pop("type", "default"))
    if kind not in ROPE_TYPES:
        raise ConfigError(
            f"RoPE scaling {kind!r} is not supported; these are: {', '.join(ROPE_TYPES)}"
        )
    return theta, {} if kind == "default" else scaling


def _sliding_windows(raw: dict[str, Any]) -> tuple[int | None, ...]:
    layers, window = range(raw["num_hidden_layers"]), raw.get("sliding_window", 4096)
    if raw["model_type"] == "mistral":
        return tuple(window for _ in layers)
    if raw["model_type"] == "llama" or not raw.get("use_sliding_window"):
        return tuple(None for _ in layers)
    if kinds := raw.get("layer_types"):
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    return tuple(window if layer >= raw.get("max_window_layers", 28) else None for layer in layers)
