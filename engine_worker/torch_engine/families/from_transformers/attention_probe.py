"""Learning what a model asks of attention, by running it once with one that only records."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from engine_worker.engines.interface import needs_sidecar
from engine_worker.torch_engine.families.from_transformers.attention import (
    SINK_ARGUMENTS,
    keep_latents,
    sinks_in,
)
from engine_worker.torch_engine.layers import AttentionShape, LayerAttention

_PROBE = "tidegate_probe"
_HONOURED = {"scaling", "sliding_window", "softcap", "is_causal", *SINK_ARGUMENTS}
# These pass through attention on their way elsewhere, and decide nothing in it.
_IRRELEVANT = {"position_ids", "use_cache", "output_attentions", "output_router_logits"}
_ROWS = 3


class _Call(NamedTuple):
    module: nn.Module
    # While a tensor is held, no other can get its address.
    key: Tensor
    value: Tensor
    layer: LayerAttention


def probe_attention(decoder: PreTrainedModel, device: torch.device) -> tuple[LayerAttention, ...]:
    """Leaves `decoder` without a working attention. Raises StartupError."""
    recorder = _Recorder()
    AttentionInterface.register(_PROBE, recorder.attend)
    AttentionMaskInterface.register(_PROBE, recorder.make_mask)
    decoder.set_attn_implementation(_PROBE)
    positions = torch.arange(_ROWS, device=device)[None]
    decoder(input_ids=torch.zeros_like(positions), position_ids=positions, use_cache=False)

    calls = recorder.take_calls()
    for call in calls:
        if call.layer.is_latent:
            keep_latents(call.module)
    return tuple(call.layer for call in calls)


class _Recorder:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        # Some families say nothing of a window to attention, and leave it to the mask. So windows
        # are read from the masks, as transformers' eager attention reads them.
        self._masks: list[tuple[Tensor, Callable[..., Tensor], int | None]] = []

    def take_calls(self) -> list[_Call]:
        """transformers' registry holds on to the recorder, which must not keep a model alive."""
        calls, self._calls = self._calls, []
        return calls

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
        window = self._window_of(attention_mask)
        latent_shape = _latent_shape(module, heads, head_dim, value_dim)
        layer = LayerAttention(
            shape=latent_shape or AttentionShape(heads, kv_heads, max(head_dim, value_dim)),
            scale=float(arguments.get("scaling") or head_dim**-0.5),
            window=window,
            softcap=arguments.get("softcap"),
            has_sinks=sinks_in(arguments) is not None,
            shares=self._layer_that_stores(key, value, window),
            is_latent=latent_shape is not None,
        )
        self._calls.append(_Call(module, key, value, layer))
        return value.new_zeros(1, _ROWS, heads, value_dim), None

    def _layer_that_stores(self, key: Tensor, value: Tensor, window: int | None) -> int | None:
        """The first that was given these very tensors, and keeps as many of them."""
        for index, call in enumerate(self._calls):
            is_same = _is_same(call.key, key) and _is_same(call.value, value)
            if is_same and call.layer.window == window and not call.layer.is_latent:
                return index
        return None

    def _window_of(self, given: Tensor | None) -> int | None:
        for mask, is_visible, window in self._masks:
            if _is_view_of(mask, given) and _is_causal(is_visible, window):
                return window
        raise needs_sidecar("the model's attention mask is neither causal nor a sliding window")


def _latent_shape(
    module: nn.Module, heads: int, key_dim: int, value_dim: int
) -> AttentionShape | None:
    """transformers' latent layers all make their keys and values in `expand_kv`, by `kv_b_proj`."""
    expansion = getattr(module, "kv_b_proj", None)
    if not (hasattr(module, "expand_kv") and isinstance(expansion, nn.Linear)):
        return None
    turned_width = key_dim + value_dim - expansion.out_features // heads
    return AttentionShape(heads, kv_heads=1, head_dim=expansion.in_features + turned_width)


def _is_same(first: Tensor, second: Tensor) -> bool:
    has_same_layout = first.shape == second.shape and first.stride() == second.stride()
    return has_same_layout and first.data_ptr() == second.data_ptr()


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
