"""Learning what a model asks of attention, by running it once with one that only records."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from engine_worker.engines.interface import needs_sidecar
from engine_worker.torch_engine.families.from_transformers.attention import (
    SINK_ARGUMENTS,
    sinks_in,
)
from engine_worker.torch_engine.families.model import AttentionShape, LayerAttention

_PROBE = "tidegate_probe"
_HONOURED = {"scaling", "sliding_window", "softcap", "is_causal", *SINK_ARGUMENTS}
# These pass through attention on their way elsewhere, and decide nothing in it.
_IRRELEVANT = {"position_ids", "use_cache", "output_attentions", "output_router_logits"}
_ROWS = 3


class _Call(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    attention: LayerAttention


def probe_attention(decoder: PreTrainedModel, device: torch.device) -> AttentionShape:
    """Leaves `decoder` without a working attention. Raises StartupError."""
    recorder = _Recorder()
    AttentionInterface.register(_PROBE, recorder.attend)
    AttentionMaskInterface.register(_PROBE, recorder.make_mask)
    decoder.set_attn_implementation(_PROBE)
    positions = torch.arange(_ROWS, device=device)[None]
    decoder(input_ids=torch.zeros_like(positions), position_ids=positions, use_cache=False)

    calls = recorder.calls
    if not calls:
        raise needs_sidecar("the model has no attention that transformers can replace")
    if len({call.heads for call in calls}) > 1:
        raise needs_sidecar("the model's layers differ in their number of query heads")
    return AttentionShape(
        heads=calls[0].heads,
        kv_heads=math.lcm(*(call.kv_heads for call in calls)),
        head_dim=max(call.head_dim for call in calls),
        layers=tuple(call.attention for call in calls),
    )


class _Recorder:
    def __init__(self) -> None:
        self.calls: list[_Call] = []
        # Some families say nothing of a window to attention, and leave it to the mask. So windows
        # are read from the masks, as transformers' eager attention reads them.
        self._masks: list[tuple[Tensor, Callable[..., Tensor], int | None]] = []

    def make_mask(
        self,
        mask_function: Callable[..., Tensor],
        dtype: torch.dtype,
        device: torch.device,
        local_size: int | None = None,
        **others: Any,
    ) -> Tensor:
        mask = torch.zeros(1, 1, _ROWS, _ROWS, dtype=dtype, device=device)
        self._masks.append((mask, mask_function, local_size))
        return mask

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        **arguments: Any,
    ) -> tuple[Tensor, None]:
        _check_arguments(arguments)
        _, heads, _, head_dim = query.shape
        _, kv_heads, _, value_dim = value.shape
        attention = LayerAttention(
            scale=float(arguments.get("scaling") or head_dim**-0.5),
            window=self._window_of(attention_mask),
            softcap=arguments.get("softcap"),
            has_sinks=sinks_in(arguments) is not None,
        )
        self.calls.append(_Call(heads, kv_heads, max(head_dim, value_dim), attention))
        return value.new_zeros(1, _ROWS, heads, value_dim), None

    def _window_of(self, given: Tensor | None) -> int | None:
        for mask, is_visible, window in self._masks:
            if _is_view_of(mask, given) and _is_causal(is_visible, window):
                return window
        raise needs_sidecar("the model's attention mask is neither causal nor a sliding window")


def _check_arguments(arguments: dict[str, Any]) -> None:
    if arguments.get("is_causal") is False:
        raise needs_sidecar("the model's attention is not causal")
    for name, value in arguments.items():
        is_off = value is None or (name == "dropout" and value == 0)
        if not (is_off or name in _HONOURED or name in _IRRELEVANT):
            raise needs_sidecar(f"the model passes the unknown argument {name!r} to attention")


def _is_view_of(mask: Tensor, given: Tensor | None) -> bool:
    return given is not None and given.data_ptr() == mask.data_ptr() and not given.any()


def _is_causal(is_visible: Callable[..., Tensor], window: int | None) -> bool:
    """`is_visible` takes the indices of a sequence, a head, a query and a key."""
    reach = window or 64
    queries = torch.tensor([0, 1, reach - 1, reach, reach + 1, 2 * reach])[:, None]
    keys = torch.arange(2 * reach + 2)[None]
    expected = keys <= queries
    if window:
        expected &= keys > queries - window
    first = torch.tensor(0)
    return bool((is_visible(first, first, queries, keys) == expected).all())
