"""Each caller's responses in Redis, under a time limit and a cap in bytes.

A response is kept with its whole conversation. That is cut into blocks, each named by a hash of
its owner and of all the bytes up to its end. So the turns of a conversation share its blocks,
whether their client names the last response or sends everything again.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from typing import NamedTuple

from redis.exceptions import OutOfMemoryError

from gateway.api.stored import script
from gateway.api.stored.storage import Full, Storage

_BLOCK_BYTES = 4000  # with Redis's own header, this just fits an allocation of 4 KiB
_KEY_DIGITS = 32
_BLOCKS_SENT_UNASKED = 4  # to send this many again costs less than to ask whether they are there
_BYTES_HASHED_INLINE = 1 << 20
_WRITE_ATTEMPTS = 3
_MOST_OF_CAPACITY = 4  # one response may take a quarter, so that it can't empty the store


class StoredResponse(NamedTuple):
    """Each is JSON, or a list's contents, with no line break."""

    output: bytes
    other_fields: bytes
    conversation: bytes  # up to the output


class ResponseStore:
    """Its methods raise `REDIS_ERRORS`. An `owner` sees only its own responses."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def check_fits(self, size: int) -> None:
        """Raises Full only for what no state of Redis would let in."""
        needed = size + script.RECORD_OVERHEAD
        limit = self.storage.size // _MOST_OF_CAPACITY
        if needed > limit:
            raise Full(f"{size} bytes are too many for a store that allows one response {limit}")
        if needed > self.storage.capacity // _MOST_OF_CAPACITY:
            raise OutOfMemoryError("Redis has too little memory left for this response")

    async def put(self, owner: str, name: str, response: StoredResponse) -> None:
        """Raises Full. It replaces a response of the same name."""
        await self.storage.learn_capacity()
        self.check_fits(sum(map(len, response)))
        conversation = response.conversation
        if len(conversation) > _BYTES_HASHED_INLINE:
            keys = await asyncio.to_thread(_block_keys, owner, conversation)
        else:
            keys = _block_keys(owner, conversation)
        rest = conversation[len(keys) * _BLOCK_BYTES :]
        value = b"\n".join((response.output, response.other_fields, rest))
        for _ in range(_WRITE_ATTEMPTS):
            if await self._write(keys, conversation, _response_key(owner, name), value):
                return
        raise Full("other responses fill the store faster than this one can be written")

    async def get(self, owner: str, name: str, *, whole: bool) -> StoredResponse | None:
        """Unless `whole`, its conversation is left empty."""
        values: list[bytes] = []
        key = _response_key(owner, name)
        while key and (whole or not values):
            found = await self.storage.run("read", key, script.RECORDS_PER_CALL if whole else 1)
            if not found:
                return None
            key = found.pop()
            values += found
        output, other_fields, rest = values[0].split(b"\n")
        conversation = b"".join([*reversed(values[1:]), rest]) if whole else b""
        return StoredResponse(output, other_fields, conversation)

    async def use_outputs(self, owner: str, names: list[str]) -> AsyncIterator[bytes]:
        """In order, up to one that is missing. Each is then kept as if it were new."""
        done = 0
        while done < len(names):
            some = names[done : done + script.RECORDS_PER_CALL]
            keys = [_response_key(owner, name) for name in some]
            outputs = await self.storage.run("use_first_lines", *keys)
            if not outputs:
                return
            done += len(outputs)
            for output in outputs:
                yield output

    async def delete(self, owner: str, name: str) -> bool:
        """Its conversation goes too, as far as no other response shares it."""
        existed = await self.storage.run("delete", _response_key(owner, name))
        await self.storage.run_until_done("tidy")
        return bool(existed)

    async def _write(
        self, keys: list[bytes], conversation: bytes, key: bytes, value: bytes
    ) -> bool:
        """False if a block that was there has given way meanwhile."""
        size = len(conversation) + len(value) + (len(keys) + 1) * script.RECORD_OVERHEAD
        start = 0
        if len(keys) > _BLOCKS_SENT_UNASKED:
            start = await self.storage.run("count_held", b"".join(keys), len(keys[0]))
        for first in range(start, len(keys) + 1, script.RECORDS_PER_CALL):
            end = first + script.RECORDS_PER_CALL
            records: list[bytes] = []
            for index in range(first, min(end, len(keys))):
                offset = index * _BLOCK_BYTES
                records += (keys[index], conversation[offset : offset + _BLOCK_BYTES])
            if end > len(keys):
                records += (key, value)
            parent = keys[first - 1] if first else b""
            result = await self.storage.run_until_done("write", size, parent, *records)
            if result == script.FULL:
                raise Full("the store has no room beside its episodes")
            if result == script.NO_PARENT:
                return False
        return True


def _response_key(owner: str, name: str) -> bytes:
    digest = hashlib.sha256(f"{owner}\n{name}".encode())
    return script.RESPONSE + digest.hexdigest()[:_KEY_DIGITS].encode()


def _block_keys(owner: str, conversation: bytes) -> list[bytes]:
    """Of its whole blocks."""
    digest = hashlib.sha256(f"{owner}\n".encode())
    keys = []
    for end in range(_BLOCK_BYTES, len(conversation) + 1, _BLOCK_BYTES):
        digest.update(conversation[end - _BLOCK_BYTES : end])
        keys.append(script.BLOCK + digest.hexdigest()[:_KEY_DIGITS].encode())
    return keys
