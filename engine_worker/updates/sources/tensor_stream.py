"""Tensors over a byte stream between two workers: for each, a line of JSON and then its bytes."""

from collections.abc import Iterator
from io import BufferedIOBase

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

_SENT_PIECE_BYTES = 1 << 20


def pieces(tensor: RawTensor) -> Iterator[bytes]:
    fields = [tensor.name, tensor.dtype, tensor.shape, xxhash.xxh3_64_hexdigest(tensor.data.data)]
    yield orjson.dumps({"tensor": fields}, option=orjson.OPT_APPEND_NEWLINE)
    for start in range(0, len(tensor.data), _SENT_PIECE_BYTES):
        yield tensor.data[start : start + _SENT_PIECE_BYTES].tobytes()


def notice(error: str) -> bytes:
    """Stands in a tensor's place, to say that the sender can't go on."""
    return orjson.dumps({"error": error}, option=orjson.OPT_APPEND_NEWLINE)


def read_tensor(stream: BufferedIOBase, expected: str) -> IncomingTensor:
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


def _read_pieces(stream: BufferedIOBase, tensor: TensorInfo, checksum: str) -> Iterator[Bytes]:
    digest = xxhash.xxh3_64()
    for start in range(0, tensor.size, PIECE_BYTES):
        piece = np.empty(min(PIECE_BYTES, tensor.size - start), np.uint8)
        if stream.readinto(piece.data) != len(piece):
            raise WeightsError(f"the transfer broke off inside tensor {tensor.name}")
        digest.update(piece.data)
        yield piece
    if digest.hexdigest() != checksum:
        raise WeightsError(f"tensor {tensor.name} was damaged on its way")
