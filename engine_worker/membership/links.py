"""The worker's end of its links, one to each gateway."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator

from engine_worker.membership.backlogs import Backlogs
from engine_worker.scheduling.queue import Output
from engine_worker.scheduling.step import Adapter
from readiness.records import WeightsId
from tidegate.protocol import messages
from tidegate.protocol.messages import Message, Step, StepAdapter
from tidegate.runtime.connection import Connection


class Link:
    def __init__(self, id: str, connection: Connection) -> None:
        self.id = id
        self.connection = connection
        self.silent_heartbeats = 0
        self.last_call = 0  # the number of the last call whose commands were carried out
        self.closed = asyncio.Event()
        self.backlogs = Backlogs(self.send, connection.drained)
        self._upload: Connection | None = None
        self._unsent: list[bytes] = []

    def replace_upload(self, connection: Connection | None) -> None:
        """The last one may have broken without our knowing, and would stay open for ever."""
        if self._upload and self._upload is not connection:
            self._upload.drop()
        self._upload = connection

    def send(self, message: Message) -> None:
        """Whatever is sent in one turn of the event loop goes in one write."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.flush)
        self._unsent.append(messages.encode(message))

    def flush(self) -> None:
        if self._unsent:
            self.connection.write_chunk(b"".join(self._unsent))
            self._unsent = []


class Links:
    def __init__(self, on_close: Callable[[Link], None]) -> None:
        self._by_id: dict[str, Link] = {}
        self._on_close = on_close

    def __iter__(self) -> Iterator[Link]:
        return iter(list(self._by_id.values()))

    def __len__(self) -> int:
        return len(self._by_id)

    @property
    def has_backlog(self) -> bool:
        return any(link.backlogs.by_key for link in self)

    def get(self, id: str) -> Link | None:
        return self._by_id.get(id)

    def open(self, id: str, connection: Connection) -> Link:
        link = Link(id, connection)
        self._by_id[id] = link
        connection.on_close = lambda: self.close(link)
        return link

    def close(self, link: Link) -> None:
        if self._by_id.pop(link.id, None):
            link.closed.set()
            link.backlogs.drop(link.backlogs.by_key)
            link.connection.drop()
            link.replace_upload(None)
            self._on_close(link)

    def close_silent(self, most_heartbeats: int) -> None:
        """Call at each heartbeat. Counting them, we don't blame a gateway for our busy spells."""
        for link in self:
            link.silent_heartbeats += 1
            if link.silent_heartbeats > most_heartbeats:
                self.close(link)

    def broadcast(self, message: Message) -> None:
        for link in self:
            link.send(message)

    def send_step(self, weights: WeightsId, outputs: list[Output]) -> None:
        """A link gets a message for the base model, and one for each adapter, in one write."""
        by_link: dict[str, dict[Adapter | None, list[messages.Output]]] = {
            id: defaultdict(list) for id in self._by_id
        }
        for sequence, token, extra in outputs:
            link_id, key = sequence.id
            if sequence.experts_from is not None and self._hold(weights, (sequence, token, extra)):
                continue
            if extra or token is None:
                by_link[link_id][sequence.adapter].append((key, token, extra or {}))
            else:
                by_link[link_id][sequence.adapter].append((key, token))
        for link in self:
            for adapter, its_outputs in by_link[link.id].items():
                link.send(_step(weights, adapter, its_outputs))
            if by_link[link.id]:
                link.flush()  # now, since the next step's thread will compete for the interpreter

    def _hold(self, weights: WeightsId, output: Output) -> bool:
        """Whether it has to wait behind its request's routed experts."""
        sequence, token, extra = output
        link_id, key = sequence.id
        backlogs = self._by_id[link_id].backlogs
        if prompt_experts := sequence.take_prompt_experts():
            keys = [each for _, each in sequence.request.ids]
            labels = _step(weights, sequence.adapter, [])
            backlogs.add_rows(keys, key, labels, *prompt_experts)
        if key not in backlogs.by_key:
            return False
        backlogs.send(key, _step(weights, sequence.adapter, [(key, token, extra or {})]))
        return True


def _step(weights: WeightsId, adapter: Adapter | None, outputs: list[messages.Output]) -> Step:
    adapter_id = StepAdapter(adapter.generation, adapter.version) if adapter else None
    return Step(weights.generation, weights.version, outputs, adapter_id)
