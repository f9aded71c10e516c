"""The splits in Redis: a copy under each fleet that the gateway follows.

So they are found whichever fleets are added or dropped, and gateways that merely share a Redis
don't share them.
"""

from collections.abc import Iterable
from typing import NamedTuple

from redis.asyncio import Redis

from gateway.api.splits.table import SplitTable, parse_table

# Gives each copy's digest, and once each table that the caller doesn't have.
_READ = """
local digests, tables, seen = {}, {}, {[''] = true, [ARGV[1]] = true}
for index, key in ipairs(KEYS) do
  local digest = redis.call('HGET', key, 'digest') or ''
  digests[index] = digest
  if not seen[digest] then table.insert(tables, redis.call('HGET', key, 'table') or '') end
  seen[digest] = true
end
local time = redis.call('TIME')
return {time[1] * 1000 + math.floor(time[2] / 1000), digests, tables}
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
    digests: list[bytes]
    tables: list[SplitTable]  # those that differ from the reader's


class SplitStore:
    def __init__(self, redis: Redis, fleets: Iterable[str]) -> None:
        self._keys = [f"tidegate:{fleet}:routes" for fleet in fleets]
        self._read = redis.register_script(_READ)
        self._write = redis.register_script(_WRITE)

    async def read(self, known: SplitTable) -> Copies:
        now, digests, tables = await self._read(self._keys, [known.digest])
        where = "the table of routes in Redis"
        return Copies(now, digests, [parse_table(each, where) for each in tables])

    async def write(self, table: SplitTable, over: Copies) -> bool:
        """False if a copy has changed since it was read."""
        if set(over.digests) == {table.digest}:
            return True
        return bool(await self._write(self._keys, [table.digest, table.encoded, *over.digests]))
