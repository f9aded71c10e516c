"""Adapters that come over the network, from a trainer's memory or from another worker's.

A gateway uploads a trainer's adapter to one worker, and the others fetch it from there.
"""

import contextlib
from collections.abc import Iterator

import httpx
import numpy as np

from engine_worker.checkpoints.tensor import WeightsError
from tidegate.runtime.keys import bearer
from tidegate.transfer.adapter_files import LoraFiles, parse_adapter_body

_SILENCE_SECONDS = 30


class Uploads:
    """The adapters that gateways have uploaded to this worker, while they are being loaded."""

    def __init__(self, worker_key: str | None) -> None:
        self._worker_key = worker_key
        self._by_id: dict[str, LoraFiles] = {}

    @contextlib.contextmanager
    def holding(self, id: str, files: LoraFiles) -> Iterator[None]:
        self._by_id[id] = files
        try:
            yield
        finally:
            self._by_id.pop(id, None)

    def get(self, id: str) -> LoraFiles | None:
        return self._by_id.get(id)

    def read(self, url: str) -> LoraFiles:
        """On any worker, and on a thread. An upload's URL ends with its id, which is random."""
        return self.get(url.rpartition("/")[2]) or fetch_adapter(url, self._worker_key)


class ArrivingAdapter:
    """Each piece is copied once, to its place, so that no single step takes long."""

    def __init__(self, size: int) -> None:
        self._body = np.empty(size, np.uint8).data
        self._received = 0

    def add(self, piece: bytes) -> None:
        end = self._received + len(piece)
        self._body[self._received : end] = piece
        self._received = end

    def files(self) -> LoraFiles:
        try:
            return parse_adapter_body(self._body[: self._received])
        except ValueError as error:
            raise WeightsError(str(error)) from None


def fetch_adapter(url: str, key: str | None) -> LoraFiles:
    """From another worker. It blocks, and raises WeightsError."""
    request = httpx.stream(
        "GET",
        url,
        headers=bearer(key),
        timeout=_SILENCE_SECONDS,
        verify=url.startswith("https"),  # loading certificates takes longer than most adapters do
        trust_env=False,
    )
    try:
        with request as response:
            if response.status_code != 200:
                raise WeightsError(f"the worker with the adapter answered {response.status_code}")
            adapter = ArrivingAdapter(int(response.headers["content-length"]))
            for piece in response.iter_raw():
                adapter.add(piece)
    except httpx.HTTPError as error:
        raise WeightsError(f"the adapter could not be fetched: {error!r}") from error
    return adapter.files()
