"""One fleet's episodes in Redis. Each write is safe to repeat, and each step is small."""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import orjson

from gateway.api.stored import episode_script as script
from gateway.api.stored.batching import Argument
from gateway.api.stored.episode_records import (
    Call,
    Earlier,
    Episode,
    Terms,
    new_episode_id,
    pack_details,
    pack_tokens,
    tag_of,
    unpack_call,
    unpack_tokens,
)
from gateway.api.stored.script import CALL_AGAIN
from gateway.api.stored.storage import Full, Storage

IDLE_SECONDS = 24 * 3600

_PIECE_BYTES = 32_000  # with Redis's own header, this just fits an allocation of 32 KiB
_SMALLEST_CALL = 1000  # in bytes
_BYTES_PACKED_INLINE = 1 << 20
_BYTES_PER_MASK = 1000  # what handling one costs, besides its ids

Field = tuple[Argument, bytes]


class Missing(Exception):
    """It never was, has ended, or has been lost whole."""


class Lost(Exception):
    """Some of it is gone, or may be."""


class NotAllowed(Exception):
    """Redis refuses a command that the script needs."""


class OverBudget(Exception):
    """Other calls have taken the tokens that this one needs."""


class EpisodeStore:
    """Its methods raise the errors above, Full, and `REDIS_ERRORS`."""

    def __init__(self, storage: Storage, fleet: str, idle_seconds: float = IDLE_SECONDS) -> None:
        self.storage = storage
        self._fleet = fleet
        self._idle_ms = round(idle_seconds * 1000)

    async def create(self, terms: Terms) -> str:
        await self.storage.learn_capacity()
        id = new_episode_id(self._fleet)
        await self._run("create_episode", id, orjson.dumps(terms))
        return id

    async def check(self, id: str) -> None:
        await self._run("check_episode", id)

    async def open(self, id: str, *, needs_room: bool = False) -> Episode:
        await self.storage.learn_capacity()
        terms, calls, spent, age_ms, room = await self._run("open_episode", id)
        if needs_room and room < _SMALLEST_CALL:
            raise Full
        terms = Terms(**orjson.loads(terms))
        return Episode(id, self._fleet, terms, int(calls), int(spent), age_ms / 1000)

    async def find(self, episode: Episode, keys: Sequence[bytes]) -> Earlier | None:
        """The call with the last of `keys` that any has."""
        for end in range(len(keys), 0, -script.FIELDS_PER_CALL):
            some = keys[max(0, end - script.FIELDS_PER_CALL) : end]
            found = await self._run("find_field", episode.id, *map(_key_field, reversed(some)))
            if found:
                from_end, value = found
                name, _, note = value.partition(b" ")
                tokens = await self._tokens_up_to(episode.id, name)
                return Earlier(end - 1 - from_end, name.decode(), unpack_tokens(tokens), note)
        return None

    async def record(self, episode: Episode, call: Call) -> None:
        """Nobody sees the call until its last write."""
        if _is_large(call):
            fields, entry = await asyncio.to_thread(_fields_of, call)
        else:
            fields, entry = _fields_of(call)
        size_left = _size_of(fields) + len(entry) + len(script.RECORDED) + 2 * script.FIELD_OVERHEAD
        facts = (call.name, len(call.output), episode.terms.token_budget or 0)
        batches = list(_in_batches(fields))
        for batch in batches:
            ending = entry if batch is batches[-1] else ""
            flat = [each for field in batch for each in field]
            await self._run("write_call", episode.id, *facts, size_left, ending, *flat)
            size_left -= _size_of(batch)

    async def abandon(self, episode: Episode, call: Call) -> None:
        await self._run("abandon_call", episode.id, call.name)

    async def calls_of(self, episode: Episode) -> list[Call]:
        """Those that it had when it was opened, in the order in which they were recorded."""
        calls: list[Call] = []
        for first in range(0, episode.calls, script.FIELDS_PER_CALL):
            last = min(first + script.FIELDS_PER_CALL, episode.calls)
            numbered = [f"call:{index + 1}" for index in range(first, last)]
            layouts = [_layout(entry.decode()) for entry in await self._read(episode.id, numbered)]
            fields = []
            for name, tokens, details in layouts:
                fields += [*tokens, *details, f"{name}:state"]
            values = await self._read(episode.id, fields)
            calls += await asyncio.to_thread(_unpack_calls, layouts, values)
        return calls

    async def delete(self, id: str) -> bool:
        return bool(await self._run("delete_episode", id))

    async def delete_unused(self, seconds: float) -> list[str]:
        """Returns their tags."""
        tags: list[str] = []
        times = (self._idle_ms, round(seconds * 1000))
        while some := await self.storage.run("delete_unused_episodes", "", *times):
            tags += map(bytes.decode, some)
        return tags

    async def _tokens_up_to(self, id: str, piece: bytes) -> bytes:
        pieces: list[bytes] = []
        while piece:
            *found, piece = await self._run("read_tokens", id, piece)
            pieces += found
        return b"".join(reversed(pieces))

    async def _read(self, id: str, fields: list[str]) -> list[bytes]:
        values: list[bytes] = []
        while some := fields[len(values) : len(values) + script.FIELDS_PER_CALL]:
            values += await self._run("read_fields", id, *some)
        return values

    async def _run(self, action: str, id: str, *arguments: Argument) -> Any:
        result = CALL_AGAIN
        while result == CALL_AGAIN:
            result = await self.storage.run(action, tag_of(id), self._idle_ms, *arguments)
        match result:
            case script.MISSING:
                raise Missing
            case script.DAMAGED:
                raise Lost("Redis has lost a part of it")
            case script.OTHER_SERVER:
                raise Lost("Redis has restarted or failed over, and may have lost its last calls")
            case script.OVER_BUDGET:
                raise OverBudget
            case script.NOT_ALLOWED:
                raise NotAllowed
            case script.FULL:
                raise Full
        return result


def _key_field(key: bytes) -> bytes:
    return b"key:" + key


def _layout(entry: str) -> tuple[str, list[str], list[str]]:
    """A call's name, and the fields of its tokens and of its details, each in order."""
    name, token_pieces, detail_pieces = entry.split()
    tokens = [f"{name}:{index}" for index in range(int(token_pieces) - 1, 0, -1)]
    details = [f"{name}:details:{index}" for index in range(int(detail_pieces))]
    return name, [*tokens, name], details


def _is_large(call: Call) -> bool:
    size = sum(mask.nbytes + _BYTES_PER_MASK for mask in call.masks or ())
    if call.routed_experts is not None:
        size += call.routed_experts.nbytes
    return size > _BYTES_PACKED_INLINE


def _fields_of(call: Call) -> tuple[list[Field], str]:
    """And its entry. Its keys come last, so that no call can go on from half of it."""
    token_pieces = _cut(pack_tokens(call))
    detail_pieces = _cut(pack_details(call))
    entry = f"{call.name} {len(token_pieces)} {len(detail_pieces)}"
    _, token_fields, detail_fields = _layout(entry)
    fields: list[Field] = list(zip(detail_fields, detail_pieces, strict=True))
    before = call.parent or ""
    for field, piece in zip(token_fields, token_pieces, strict=True):
        fields += [(field, piece), (f"{field}:before", before.encode())]
        before = field
    fields += [(_key_field(key), call.name.encode() + b" " + call.note) for key in call.keys]
    return fields, entry


def _unpack_calls(
    layouts: list[tuple[str, list[str], list[str]]], values: list[bytes]
) -> list[Call]:
    calls = []
    rest = iter(values)
    for name, token_fields, detail_fields in layouts:
        tokens = b"".join(islice(rest, len(token_fields)))
        details = b"".join(islice(rest, len(detail_fields)))
        calls.append(unpack_call(name, tokens, details, next(rest) == script.ABANDONED))
    return calls


def _cut(data: bytes) -> list[bytes]:
    starts = range(0, max(1, len(data)), _PIECE_BYTES)
    return [data[start : start + _PIECE_BYTES] for start in starts]


def _size_of(fields: list[Field]) -> int:
    return sum(len(value) + script.FIELD_OVERHEAD for _, value in fields)


def _in_batches(fields: list[Field]) -> Iterator[list[Field]]:
    batch: list[Field] = []
    for field in fields:
        if _size_of(batch) >= script.BYTES_PER_CALL:
            yield batch
            batch = []
        batch.append(field)
    yield batch
