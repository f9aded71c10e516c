"""A push carries only tensors, so the trainer compares the rest of its model with the fleet's."""

import json
from typing import Any

from tidegate.trainer.control import FleetError

# What a model computes with that no tensor's shape shows. Trainers change many other keys.
_COMPARED = (
    "rope_parameters",
    "rms_norm_eps",
    "layer_norm_eps",
    "layer_norm_epsilon",
    "norm_eps",
    "hidden_act",
    "hidden_activation",
    "mamba_hidden_act",
    "mlp_hidden_act",
    "linear_allow_neg_eigval",
    "num_attention_heads",
    "num_key_value_heads",
    "sliding_window",
    "layer_types",
    "no_rope_layers",
    "num_experts_per_tok",
    "norm_topk_prob",
    "routed_scaling_factor",
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "attention_multiplier",
    "embedding_multiplier",
    "residual_multiplier",
    "logits_scaling",
    "logit_scale",
)


def config_of(model: object) -> Any:
    """transformers' config, or None for anything but one of its models, bare or in DDP."""
    config = getattr(getattr(model, "module", model), "config", None)
    return config if hasattr(config, "get_text_config") else None


def check_config(config: Any, server_info: dict[str, Any]) -> None:
    from transformers import CONFIG_MAPPING  # it is slow to import, but `config` has done so

    served = server_info["vllm_config"]["model_config"].get("hf_config")
    if not served or served.get("model_type") not in CONFIG_MAPPING:
        return
    served = json.loads(json.dumps(served), object_hook=_float_if_tagged)
    fleets = CONFIG_MAPPING[served["model_type"]].from_dict(served).get_text_config().to_dict()
    own = config.get_text_config().to_dict()
    for name in _COMPARED:
        if name in own and name in fleets and own[name] != fleets[name]:
            message = (
                f"this model has {name} {own[name]}, but the fleet's has {fleets[name]}; "
                "a push replaces tensors only, so start the fleet on the trainer's model"
            )
            raise FleetError(message, 400, "config_differs")


def _float_if_tagged(value: dict[str, Any]) -> Any:
    """JSON has no Infinity, which Mamba's `time_step_limit` holds."""
    return float(value["__float__"]) if "__float__" in value else value
