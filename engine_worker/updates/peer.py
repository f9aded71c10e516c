"""Copying the fleet's weights from a worker that holds them.

The stream has a line of JSON for each tensor, and then its bytes.
"""

import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import Any

import httpx
import numpy as np
import orjson
import xxhash

from engine_worker.checkpoints.tensor import (
    PIECE_BYTES,
    Bytes,
    IncomingTensor,
    RawTensor,
    TensorInfo,
    WeightsError,
)
from readiness.records import WeightsId
from tidegate.runtime.keys import bearer

_SILENCE_SECONDS = 30
_SENT_PIECE_BYTES = 1 << 20


def stream_to_peer(tensors: Iterable[RawTensor]) -> Iterator[bytes]:
    """If `tensors` raises WeightsError, the cause is sent in place of the next one."""
    try:
        for tensor in tensors:
            checksum = xxhash.xxh3_64_hexdigest(tensor.data.data)
            fields = [tensor.name, tensor.dtype, tensor.shape, checksum]
            yield orjson.dumps({"tensor": fields}, option=orjson.OPT_APPEND_NEWLINE)
            for start in range(0, len(tensor.data), _SENT_PIECE_BYTES):
                yield tensor.data[start : start + _SENT_PIECE_BYTES].tobytes()
    except WeightsError as error:
        yield orjson.dumps({"error": str(error)}, option=orjson.OPT_APPEND_NEWLINE)


class _BodyAsFile(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(piece))
        buffer[:count] = piece[:count]
        self._rest = piece[count:]
        return count


@contextlib.contextmanager
def open_peer(
    url: str, key: str | None, weights: WeightsId, names: Iterable[str], *, with_tower: bool = False
) -> Iterator[Iterator[IncomingTensor]]:
    """Read the tensors in the block, and in order."""
    request = httpx.stream(
        "GET",
        f"{url}/weights/{weights.generation}/{weights.fingerprint}",
        params={"tower": 1} if with_tower else None,
        headers=bearer(key),
        timeout=_SILENCE_SECONDS,
        trust_env=False,
    )
    try:
        with request as response:
            if response.status_code != 200:
                raise WeightsError(f"it answered {response.status_code}")
            stream = io.BufferedReader(_BodyAsFile(response.iter_raw()))
            yield (_read_tensor(stream, name) for name in sorted(names))
    except httpx.HTTPError as error:
        raise WeightsError(f"the connection failed: {error!r}") from error


def _read_tensor(stream: io.BufferedIOBase, expected: str) -> IncomingTensor:
    """Its pieces must be read before the next tensor is."""
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise WeightsError(f"the transfer broke off before tensor {expected}")
    message = orjson.loads(line)
    if message.get("error"):
        raise WeightsError(f"the transfer failed at tensor {expected}: {message['error']}")
    name, dtype, shape, checksum = message["tensor"]
    if name != expected:
        raise WeightsError(f"tensor {expected} was damaged on its way")
    tensor = TensorInfo(name, dtype, tuple(shape))
    return IncomingTensor(name, dtype, tensor.shape, _read_pieces(stream, tensor, checksum))


def _read_pieces(stream: io.BufferedIOBase, tensor: TensorInfo, checksum: str) -> Iterator[Bytes]:
    digest = xxhash.xxh3_64()
    for start in range(0, tensor.size, PIECE_BYTES):
        piece = np.empty(min(PIECE_BYTES, tensor.size - start), np.uint8)
        if stream.readinto(piece.data) != len(piece):
            raise WeightsError(f"the transfer broke off inside tensor {tensor.name}")
        digest.update(piece.data)
        yield piece
    if digest.hexdigest() != checksum:
        raise WeightsError(f"tensor {tensor.name} was damaged on its way")
