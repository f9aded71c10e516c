"""The worker's end of its links: lines up to each gateway, and its commands down."""

import asyncio
import time
from collections.abc import Callable, Iterator
from typing import Any

import orjson

from engine_worker.scheduling.scheduler import Output
from readiness.records import WeightsId
from tidegate.runtime.server import Connection


class Link:
    def __init__(self, id: str, connection: Connection) -> None:
        self.id = id
        self.connection = connection
        self.heard_at = time.monotonic()
        self.commands_seen = 0
        self.closed = asyncio.Event()
        self._lines: list[bytes] = []

    def send(self, *message: Any) -> None:
        """Whatever is sent in one turn of the event loop goes in one write."""
        if not self._lines:
            asyncio.get_running_loop().call_soon(self.flush)
        self._lines.append(orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE))

    def flush(self) -> None:
        if self._lines:
            lines, self._lines = self._lines, []
            self.connection.write_chunk(b"".join(lines))


class Links:
    def __init__(self, on_close: Callable[[str], None]) -> None:
        self._by_id: dict[str, Link] = {}
        self._on_close = on_close

    def __iter__(self) -> Iterator[Link]:
        return iter(list(self._by_id.values()))

    def get(self, id: str) -> Link | None:
        return self._by_id.get(id)

    def open(self, id: str, connection: Connection) -> Link:
        link = self._by_id[id] = Link(id, connection)
        connection.on_close = lambda: self.close(link)
        return link

    def close(self, link: Link) -> None:
        if self._by_id.pop(link.id, None):
            link.closed.set()
            link.connection.drop()
            self._on_close(link.id)

    def close_silent(self, seconds: float) -> None:
        for link in self:
            if time.monotonic() - link.heard_at >= seconds:
                self.close(link)

    def broadcast(self, *message: Any) -> None:
        for link in self:
            link.send(*message)

    def send_step(self, weights: WeightsId, outputs: list[Output]) -> None:
        frames: dict[str, list[tuple[Any, ...]]] = {id: [] for id in self._by_id}
        for sequence, token, extra in outputs:
            id, key = sequence.id
            frames[id].append((key, token, extra) if extra else (key, token))
        for link in self:
            if frame := frames[link.id]:
                link.send("step", weights.generation, weights.version, frame)
                link.flush()  # now, since the next step's thread will compete for the interpreter
