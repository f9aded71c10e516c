"""Tensors over a byte stream, from a peer or from the broadcast receiver: a JSON line, then the bytes."""

from typing import IO, Any

import numpy as np
import orjson
import xxhash

from engine_worker.checkpoints.tensor import RawTensor, WeightsError, byte_count


def header(tensor: RawTensor) -> bytes:
    fields = [tensor.name, tensor.dtype, tensor.shape, xxhash.xxh3_64_hexdigest(tensor.data.data)]
    return orjson.dumps({"tensor": fields}, option=orjson.OPT_APPEND_NEWLINE)


def notice(error: str | None) -> bytes:
    """Stands in a tensor's place, to say that the sender is ready (None) or can't go on."""
    return orjson.dumps({"error": error}, option=orjson.OPT_APPEND_NEWLINE)


def read_notice(stream: IO[bytes]) -> None:
    _read_line(stream, "its first message")


def read_tensor(stream: IO[bytes], expected: str) -> RawTensor:
    name, dtype, shape, checksum = _read_line(stream, f"tensor {expected}")["tensor"]
    data = np.empty(byte_count(dtype, shape), np.uint8)
    for at in range(0, len(data), 1 << 20):
        piece = data[at : at + (1 << 20)]
        if len(received := stream.read(len(piece))) != len(piece):
            raise WeightsError(f"the transfer broke off inside tensor {expected}")
        piece[:] = np.frombuffer(received, np.uint8)
    if name != expected or xxhash.xxh3_64_hexdigest(data.data) != checksum:
        raise WeightsError(f"tensor {expected} was damaged on its way")
    return RawTensor(name, dtype, tuple(shape), data)


def _read_line(stream: IO[bytes], awaited: str) -> dict[str, Any]:
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise WeightsError(
            f"the transfer broke off before {awaited}: the sender died or sent another size"
        )
    message: dict[str, Any] = orjson.loads(line)
    if message.get("error"):
        raise WeightsError(f"the transfer failed at {awaited}: {message['error']}")
    return message
