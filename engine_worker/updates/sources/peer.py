"""Copying the fleet's weights from a worker that holds them."""

import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import Any

import httpx

from engine_worker.checkpoints.tensor import IncomingTensor, WeightsError
from engine_worker.updates.sources.tensor_stream import read_tensor
from readiness.records import WeightsId
from tidegate.runtime.keys import bearer

_SILENCE_SECONDS = 30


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
    url: str, key: str | None, weights: WeightsId, names: Iterable[str]
) -> Iterator[Iterator[IncomingTensor]]:
    """Read the tensors in the block, and in order."""
    request = httpx.stream(
        "GET",
        f"{url}/weights/{weights.generation}/{weights.fingerprint}",
        headers=bearer(key),
        timeout=_SILENCE_SECONDS,
        trust_env=False,
    )
    try:
        with request as response:
            if response.status_code != 200:
                raise WeightsError(f"it answered {response.status_code}")
            stream = io.BufferedReader(_BodyAsFile(response.iter_raw()))
            yield (read_tensor(stream, name) for name in sorted(names))
    except httpx.HTTPError as error:
        raise WeightsError(f"the connection failed: {error!r}") from error
