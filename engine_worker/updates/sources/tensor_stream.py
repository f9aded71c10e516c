"""Tensors over a byte stream, from a peer or the broadcast receiver: a JSON line, then bytes."""

from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import orjson
import xxhash

from engine_worker.checkpoints.tensor import RawTensor, WeightsError, byte_count

_PIECE_BYTES = 1 << 20


def header(tensor: RawTensor) -> bytes:
    fields = [tensor.name, tensor.dtype, tensor.shape, xxhash.xxh3_64_hexdigest(tensor.data.data)]
    return orjson.dumps({"tensor": fields}, option=orjson.OPT_APPEND_NEWLINE)


def pieces(tensor: RawTensor) -> Iterator[bytes]:
    yield header(tensor)
    for start in range(0, len(tensor.data), _PIECE_BYTES):
        yield tensor.data[start : start + _PIECE_BYTES].tobytes()


def notice(error: str | None) -> bytes:
    """Stands in a tensor's place, to say that the sender is ready (None) or can't go on."""
    return orjson.dumps({"error": error}, option=orjson.OPT_APPEND_NEWLINE)


def read_notice(stream: IO[bytes]) -> None:
    _read_line(stream, "its first message")


def read_tensor(stream: IO[bytes], expected: str) -> RawTensor:
    name, dtype, shape, checksum = _read_line(stream, f"tensor {expected}")["tensor"]
    data = np.empty(byte_count(dtype, shape), np.uint8)
    for start in range(0, len(data), _PIECE_BYTES):
        piece = data[start : start + _PIECE_BYTES]
        received = stream.read(len(piece))
        if len(received) != len(piece):
            raise WeightsError(f"the transfer broke off inside tensor {expected}")
        piece[:] = np.frombuffer(received, np.uint8)
    if name != expected or xxhash.xxh3_64_hexdigest(data.data) != checksum:
        raise WeightsError(f"tensor {expected} was damaged on its way")
    return RawTensor(name, dtype, tuple(shape), data)


def _read_line(stream: IO[bytes], awaited: str) -> dict[str, Any]:
    line = stream.readline()
    if not line.endswith(b"\n"):
        cause = "the sender died or sent another size"
        raise WeightsError(f"the transfer broke off before {awaited}: {cause}")
    message: dict[str, Any] = orjson.loads(line)
    if message.get("error"):
        raise WeightsError(f"the transfer failed at {awaited}: {message['error']}")
    return message
