"""A mixture's experts on a GPU where torch's grouped product loops over them on the host.

That waits for the GPU in every layer, so no graph can hold it. transformers' batched product
doesn't wait, but copies an expert's matrices for each row that uses it. So it serves a few rows.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import batched_mm_experts_forward

# At about twice this, transformers' estimates have the copies cost more than the loop.
_MOST_ROWS = 16


def batch_few_rows(decoder: nn.Module, most_bytes: int) -> None:
    """One layer's copies take at most `most_bytes`."""
    for module in decoder.modules():
        # transformers gives this attribute to each module that has its interface for experts.
        if hasattr(module, "is_concatenated"):
            vars(module)["forward"] = functools.partial(_run, module, module.forward, most_bytes)


def _run(
    experts: Any,
    grouped: Callable[..., Tensor],
    most_bytes: int,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    up = experts.gate_up_proj if experts.has_gate else experts.up_proj
    expert_bytes = (up.nbytes + experts.down_proj.nbytes) // len(up)
    if len(hidden_states) > _MOST_ROWS or top_k_index.numel() * expert_bytes > most_bytes:
        return grouped(hidden_states, top_k_index, top_k_weights)
    out: Tensor = batched_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)
    return out
