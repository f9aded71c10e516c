"""The Llama-family decoder: Llama, Mistral, Qwen2 and Qwen3 differ only in their config."""

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_worker.checkpoints.config import EMBEDDING, FINAL_NORM, LM_HEAD, ModelConfig
from engine_worker.checkpoints.library import import_transformers
from engine_worker.torch_engine.families.model import Angles, Kernels, Rotation, float32_logits
from engine_worker.torch_engine.layers import AttentionShape, LayerAttention, StateShape
from engine_worker.torch_engine.parameters.base import Parameters


class Llama:
    states: tuple[StateShape, ...] = ()

    def __init__(self, config: ModelConfig, parameters: Parameters, device: torch.device) -> None:
        self.config = config
        self.device = device
        self.dtype = parameters.dtype
        self.vocab_size = config.vocab_size
        scale = config.head_dim**-0.5
        shape = AttentionShape(
            config.num_attention_heads, config.num_key_value_heads, config.head_dim
        )
        self.attention = tuple(
            LayerAttention(shape, scale, window) for window in config.sliding_windows
        )
        frequencies, self.rope_gain = rope_frequencies(config)
        self.frequencies = frequencies.to(device)
        self.parameters = parameters
        self._live = parameters.live

    def forward(self, tokens: Tensor, outputs: Tensor | None, kernels: Kernels) -> Tensor:
        eps = self.config.rms_norm_eps
        angles = self.angles(kernels.positions)
        last_layer = self.config.num_hidden_layers - 1
        residual = F.embedding(tokens, self._live[EMBEDDING]).to(self.dtype)  # [rows, hidden]
        # The output of the last attention or MLP, which the next norm adds to the residual.
        update = None
        adapters = kernels.batch.adapters

        def project(rows: Tensor, name: str) -> Tensor:
            bias = self._live.get(name + ".bias")
            product = kernels.project(rows, self._live[name + ".weight"], bias)
            if adapters:
                adapters.add(name, rows, product)
            return product

        for layer in range(self.config.num_hidden_layers):
            prefix = f"model.layers.{layer}."

            attention_norm = self._live[prefix + "input_layernorm.weight"]
            hidden = kernels.add_norm(residual, update, attention_norm, eps)
            qkv = project(hidden, prefix + "self_attn.qkv_proj")
            attended = kernels.attend(layer, qkv, Rotation(angles, self._head_norms(prefix), eps))
            if outputs is not None and layer == last_layer:
                # All of the KV is stored by now, so only the output rows need the remaining work.
                attended = attended[outputs]
                residual = residual[outputs]
                adapters = adapters and adapters.of_rows(outputs)
                if len(outputs) == 0:
                    return residual
            update = project(attended, prefix + "self_attn.o_proj")

            mlp_norm = self._live[prefix + "post_attention_layernorm.weight"]
            hidden = kernels.add_norm(residual, update, mlp_norm, eps)
            # A name for the product, the widest tensor of a step, would keep it in memory longer.
            activated = kernels.activate(project(hidden, prefix + "mlp.gate_up_proj"))
            update = project(activated, prefix + "mlp.down_proj")
        return kernels.add_norm(residual, update, self._live[FINAL_NORM], eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return float32_logits(hidden, self._live[LM_HEAD])

    def angles(self, positions: Tensor) -> Angles:
        angles = positions[:, None] * self.frequencies
        if self.rope_gain == 1.0:
            return Angles(angles.cos(), angles.sin(), self.dtype)
        return Angles(angles.cos() * self.rope_gain, angles.sin() * self.rope_gain, self.dtype)

    def _head_norms(self, prefix: str) -> tuple[Tensor, Tensor] | None:
        if not self.config.qk_norm:
            return None
        query_norm = self._live[prefix + "self_attn.q_norm.weight"]
        key_norm = self._live[prefix + "self_attn.k_norm.weight"]
        return query_norm, key_norm


def rope_frequencies(config: ModelConfig) -> tuple[Tensor, float]:
    """[head_dim / 2], and the factor by which YaRN scales the cosines and sines.

    They are float32, as in training: more exact angles would differ from those that were learned.
    """
    if not config.rope_scaling:
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        return 1.0 / config.rope_theta**exponents, 1.0
    transformers = import_transformers()
    # These families rotate whole heads, whatever the config says.
    rope = config.rope_scaling | {"rope_theta": config.rope_theta, "partial_rotary_factor": 1.0}
    holder = transformers.LlamaConfig(
        head_dim=config.head_dim,
        max_position_embeddings=config.max_position_embeddings,
        rope_parameters=rope,
    )
    frequencies, gain = transformers.ROPE_INIT_FUNCTIONS[rope["rope_type"]](holder)
    return frequencies, float(gain)
