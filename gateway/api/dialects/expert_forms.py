"""A choice's routed experts as each server spells them. All are base64, made as it is sent."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from gateway.api.dialect import Json
from gateway.text.events import Finish
from gateway.text.experts import RoutedExperts
from gateway.text.lazy_json import LazyText, base64_in_pieces
from gateway.valid_request import ExpertForm

_IDS_PER_PIECE = 1 << 16


def in_form(form: ExpertForm, finish: Finish) -> LazyText | Json | str | None:
    experts = finish.routed_experts
    assert experts is not None
    if finish.reason == "abort" and not finish.spans:  # before its first token
        return "" if form == "sglang" else None
    match form:
        case "vllm":
            return _as_npy(experts)
        case "sglang":
            return _base64(_bytes_of(experts, np.dtype("<i4")))
        case "skyrl":
            return _as_object(experts, wider=np.dtype("<i2"))
        case "prime-rl":
            return _as_object(experts, wider=np.dtype("<u2")) | {"start": experts.start}


def _as_npy(experts: RoutedExperts) -> LazyText:
    dtype = experts.shape.dtype
    header = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": _dimensions(experts)}
    np.lib.format.write_array_header_1_0(header, fields)
    return _base64(chain([header.getvalue()], _bytes_of(experts, dtype)))


def _as_object(experts: RoutedExperts, wider: np.dtype[Any]) -> Json:
    """Readers look for `data` as the first key. SkyRL refuses a wider type than the ids need."""
    fits_a_byte = experts.shape.experts <= 256 or all(ids.max() < 256 for ids in _ids_of(experts))
    dtype = np.dtype("u1") if fits_a_byte else wider
    data = _base64(_bytes_of(experts, dtype))
    return {"data": data, "shape": _dimensions(experts), "dtype": dtype.name}


def _dimensions(experts: RoutedExperts) -> tuple[int, int, int]:
    return len(experts), experts.shape.layers, experts.shape.top_k


def _ids_of(experts: RoutedExperts) -> Iterator[np.ndarray[Any, Any]]:
    for piece in experts.pieces():
        ids = np.frombuffer(piece, experts.shape.dtype)
        for start in range(0, len(ids), _IDS_PER_PIECE):
            yield ids[start : start + _IDS_PER_PIECE]


def _bytes_of(experts: RoutedExperts, dtype: np.dtype[Any]) -> Iterator[bytes]:
    return (ids.astype(dtype, copy=False).tobytes() for ids in _ids_of(experts))


def _base64(pieces: Iterable[bytes]) -> LazyText:
    return LazyText(base64_in_pieces(pieces))
