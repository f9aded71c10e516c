"""Runs any torch code on the CPU a piece at a time.

Only a thread can be left in the middle of transformers' forward pass, so the work has its own. It
runs only while its caller waits for it, so it never sees a step or a commit under way.
"""

import functools
import math
import queue
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tidegate.runtime.threads import start_thread

T = TypeVar("T")

# In one operator. It takes a core about a tenth of a second.
_MOST_MULTIPLICATIONS = 1 << 32
# With fewer, the time goes into reading the other operand again for each part.
_FEWEST_ROWS = 256


class _Abandoned(BaseException):
    """No `Exception`, so that nothing in the work can take it for a failure of its own."""


class Piecewise(Generic[T]):
    """For one caller at a time, which must see it through or abandon it."""

    def __init__(self, work: Callable[[], T]) -> None:
        # Each piece is asked for by the test of its end. None abandons the work.
        self._asked: queue.SimpleQueue[Callable[[], bool] | None] = queue.SimpleQueue()
        self._stopped: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._outcome = start_thread(functools.partial(self._run, work, torch.get_num_threads()))
        self._outcome.add_done_callback(lambda _: self._stopped.put(None))

    def advance(self, should_stop: Callable[[], bool]) -> T | None:
        """Work until `should_stop`, which is asked after each operator. None if more is left.

        Raises what the work does.
        """
        self._asked.put(should_stop)
        self._stopped.get()
        return self._outcome.result() if self._outcome.done() else None

    def abandon(self) -> None:
        """Returns once its memory is free."""
        self._asked.put(None)
        self._outcome.exception()

    def _run(self, work: Callable[[], T], threads: int) -> T:
        self._wait_until_asked()
        torch.set_num_threads(threads)  # torch keeps this, and its modes, for each thread
        with torch.inference_mode(), _ShortOperators(self._stop_if_due):
            return work()

    def _stop_if_due(self) -> None:
        if self._should_stop():
            self._stopped.put(None)
            self._wait_until_asked()

    def _wait_until_asked(self) -> None:
        should_stop = self._asked.get()
        if not should_stop:
            # Its way out may call torch, as the end of `no_grad` does, and nobody would ask again.
            self._should_stop: Callable[[], bool] = lambda: False
            raise _Abandoned
        self._should_stop = should_stop


class _ShortOperators(TorchFunctionMode):
    """Calls `after_each` operator, and cuts the long ones by rows, which don't affect each other.

    Over a large photo, one layer's attention takes minutes.
    """

    def __init__(self, after_each: Callable[[], None]) -> None:
        self._after_each = after_each

    def __torch_function__(
        self, operator: Any, types: object, arguments: Any = (), named: Any = None
    ) -> Any:
        named = named or {}
        if operator is F.linear:
            return self._linear(*arguments, **named)
        if operator is F.scaled_dot_product_attention:
            return self._attention(*arguments, **named)
        result = operator(*arguments, **named)
        self._after_each()
        return result

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        result = rows.new_empty(len(rows), len(weight))
        for part in self._parts(len(rows), weight.numel()):
            result[part] = F.linear(rows[part], weight, bias)
        return result.view(*input.shape[:-1], len(weight))

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        attend = F.scaled_dot_product_attention
        is_plain = query.dim() == 4 and len(query) == len(key) and not (is_causal or dropout_p)
        if not is_plain:
            return attend(query, key, value, attn_mask, dropout_p, is_causal, **options)
        tiles, heads, rows, width = query.shape
        keys = key.shape[-2]
        masks = attn_mask
        if masks is not None:
            # It is not widened to every head, since torch copies a mask of booleans.
            mask_heads = masks.shape[-3] if masks.dim() > 2 else 1
            masks = masks.expand(tiles, mask_heads, rows, keys)
        result = query.new_empty(tiles, heads, rows, value.shape[-1])
        for tile in range(tiles):
            one = slice(tile, tile + 1)
            for part in self._parts(rows, 2 * heads * keys * width):
                mask = None if masks is None else masks[one, :, part]
                queries = query[one, :, part]
                result[one, :, part] = attend(queries, key[one], value[one], mask, **options)
        return result

    def _parts(self, rows: int, multiplications_per_row: int) -> Iterator[slice]:
        length = max(_FEWEST_ROWS, math.ceil(_MOST_MULTIPLICATIONS / multiplications_per_row))
        for start in range(0, rows, length):
            yield slice(start, start + length)
            self._after_each()
