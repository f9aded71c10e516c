"""The splits in Redis: a copy under each fleet that the gateway follows.

So they are found whichever fleets are added or dropped, and gateways that merely share a Redis
don't share them. A Helm release has one more under its own name, since it may replace every fleet.
"""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from redis.asyncio import Redis

from gateway.api.splits.table import SplitTable, parse_table
from readiness.records import FormatError

log = logging.getLogger("tidegate.control")

# Gives each copy's digest, with its table unless the caller has that or there is none.
_READ = """
local copies = {}
for index, key in ipairs(KEYS) do
  local digest = redis.pcall('HGET', key, 'digest') or ''
  if type(digest) ~= 'string' then
    copies[index] = {'', ''}  -- the key has another type
  elseif digest == '' or digest == ARGV[1] then
    copies[index] = {digest}
  else
    copies[index] = {digest, redis.call('HGET', key, 'table') or ''}
  end
end
local time = redis.call('TIME')
return {time[1] * 1000 + math.floor(time[2] / 1000), copies}
"""

_WRITE = """
for index, key in ipairs(KEYS) do
  if (redis.call('HGET', key, 'digest') or '') ~= ARGV[index + 2] then return 0 end
end
for _, key in ipairs(KEYS) do redis.call('HSET', key, 'digest', ARGV[1], 'table', ARGV[2]) end
return 1
"""


class Copies(NamedTuple):
    """One atomic read."""

    now: int  # in milliseconds
    digests: dict[str, bytes]  # by key, of those that can be read
    tables: list[SplitTable]  # those that differ from the reader's


class SplitStore:
    def __init__(self, redis: Redis, names: Iterable[str]) -> None:
        self._keys = [f"tidegate:{name}:routes" for name in names]
        self._read = redis.register_script(_READ)
        self._write = redis.register_script(_WRITE)
        self._unreadable: set[str] = set()

    async def read(self, known: SplitTable) -> Copies:
        """A copy that can't be read is left alone. If that is every one, raises FormatError."""
        now, copies = await self._read(self._keys, [known.digest])
        digests = {}
        tables: dict[bytes, SplitTable] = {}
        errors = {}
        for key, (digest, *encoded) in zip(self._keys, copies, strict=True):
            try:
                if encoded and encoded[0] not in tables:
                    tables[encoded[0]] = parse_table(encoded[0], f"{key} in Redis")
                digests[key] = digest
            except FormatError as error:
                errors[key] = error
        if not digests:
            raise errors[self._keys[0]]
        for key in errors.keys() - self._unreadable:
            log.error(
                "skipping a copy of the routes", extra={"fields": {"cause": str(errors[key])}}
            )
        self._unreadable = set(errors)
        return Copies(now, digests, list(tables.values()))

    async def write(self, table: SplitTable, over: Copies) -> bool:
        """False if a copy has changed since it was read."""
        digests = over.digests
        if set(digests.values()) == {table.digest}:
            return True
        arguments = [table.digest, table.encoded, *digests.values()]
        return bool(await self._write(list(digests), arguments))
