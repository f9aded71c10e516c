"""A fleet's keys in Redis. Each read and each write is one script, and so atomic.

tidegate:<fleet>:state    hash: intent (JSON), epoch, revision, recovering_until
tidegate:<fleet>:reports  hash: worker id -> report (JSON)
tidegate:<fleet>:leases   sorted set: worker id, by the end of its lease
tidegate:<fleet>:ready    exists only while the fleet is ready, and holds its own expiry
"""

import secrets
from collections.abc import AsyncGenerator, Iterable

import orjson
from redis.asyncio import Redis
from redis.exceptions import RedisError

from readiness.changes import Snapshot
from readiness.records import Intent, as_json, parse_intent, parse_report
from readiness.rules import Write, can_decode

REDIS_ERRORS = (RedisError, OSError)

_PRELUDE = """
local state, reports, leases, ready = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local function field(name) return redis.call('HGET', state, name) or '' end
"""

_READ = """
local ended = redis.call('ZRANGEBYSCORE', leases, '-inf', now)
for _, id in ipairs(ended) do
  redis.call('ZREM', leases, id)
  redis.call('HDEL', reports, id)
end
local members = {}
for _, id in ipairs(redis.call('ZRANGE', leases, 0, -1)) do
  local report = redis.call('HGET', reports, id)
  if report then
    table.insert(members, {report, tostring(redis.call('ZSCORE', leases, id))})
  end
end
-- An intent that lists a broadcast's tensors is large, so it is sent only when it is news.
local intent = field('epoch') == ARGV[1] and 'same' or field('intent')
local ready_until = redis.call('GET', ready) or ''
return {now, intent, field('revision'), field('recovering_until'), ready_until, members}
"""

_WRITE = """
local revision_read, fresh, channel = ARGV[1], ARGV[2], ARGV[3]
local intent, epoch, recovering = ARGV[4], ARGV[5], ARGV[6]
local id, report, applied = ARGV[7], ARGV[8], ARGV[9]
local lease, may_join, decodes = ARGV[10], ARGV[11], ARGV[12]
local ready_until = ARGV[13]
local current = field('revision') == revision_read
if intent ~= '' then
  if not current then return 0 end
  redis.call('DEL', ready)
  redis.call('HSET', state, 'intent', intent, 'epoch', epoch, 'revision', fresh)
  if recovering ~= '0' then redis.call('HSET', state, 'recovering_until', recovering) end
  redis.call('PUBLISH', channel .. 'intent', epoch)
  return 1
end
if report ~= '' then
  local member = tonumber(redis.call('ZSCORE', leases, id) or 0) > now
  local joins = may_join == '1' and tonumber(applied) == (tonumber(field('epoch')) or 0)
  if not member and not joins then return 0 end
  if not member or redis.call('HGET', reports, id) ~= report then
    redis.call('HSET', reports, id, report)
    redis.call('HSET', state, 'revision', fresh)
    -- The fleet has changed since this worker read it, so it can't know whether it was the last
    -- one that served. To be safe the key goes, and the next cycle sets it again if it should.
    if not current and decodes == '0' then redis.call('DEL', ready) end
    redis.call('PUBLISH', channel .. 'reports', id)
  end
  redis.call('ZADD', leases, lease, id)
end
if not current then return 0 end
if ready_until ~= '' then
  if tonumber(ready_until) > now then
    redis.call('SET', ready, ready_until, 'PXAT', ready_until)
  else
    redis.call('DEL', ready)
  end
end
return 1
"""

_LEAVE = """
redis.call('ZREM', leases, ARGV[1])
redis.call('HDEL', reports, ARGV[1])
redis.call('HSET', state, 'revision', ARGV[2])
redis.call('PUBLISH', ARGV[3] .. 'reports', ARGV[1])
"""


class Store:
    def __init__(self, redis: Redis, fleet: str) -> None:
        self.redis = redis
        prefix = f"tidegate:{fleet}:"
        self._keys = [prefix + name for name in ("state", "reports", "leases", "ready")]
        # A server's databases share its channels, so two fleets of one name would hear each other.
        database = redis.connection_pool.connection_kwargs.get("db", 0)
        self._channel_prefix = f"{prefix}{database}:"
        self._read = redis.register_script(_PRELUDE + _READ)
        self._write = redis.register_script(_PRELUDE + _WRITE)
        self._leave = redis.register_script(_PRELUDE + _LEAVE)
        self._last_intent = Intent()

    async def read(self) -> Snapshot:
        intent = self._last_intent
        reply = await self._read(self._keys, [intent.epoch])
        now, stored_intent, revision, recovering_until, ready_until, members = reply
        if stored_intent != b"same":
            intent = parse_intent(orjson.loads(stored_intent)) if stored_intent else Intent()
            self._last_intent = intent
        reports = {}
        leases = {}
        for stored_report, lease_until in members:
            report = parse_report(orjson.loads(stored_report))
            reports[report.id] = report
            leases[report.id] = int(float(lease_until))
        return Snapshot(
            intent=intent,
            reports=reports,
            now=int(now),
            leases=leases,
            revision=revision.decode(),
            ready_until=int(ready_until or 0),
            recovering_until=int(recovering_until or 0),
        )

    async def write(self, write: Write) -> bool:
        """False if the fleet changed after it was read; a member's report is written even then."""
        arguments: list[str | bytes | int] = [write.revision, _new_revision(), self._channel_prefix]
        if write.intent:
            arguments += [as_json(write.intent), write.intent.epoch, write.recovering_until]
        else:
            arguments += [""] * 3
        if write.report:
            arguments += [write.report.id, as_json(write.report), write.report.epoch]
            arguments += [write.lease_until, int(write.may_join), int(can_decode(write.report))]
        else:
            arguments += [""] * 6
        arguments.append("" if write.ready_until is None else write.ready_until)
        return bool(await self._write(self._keys, arguments))

    async def leave(self, worker: str) -> None:
        """End a lease early. The worker has reported `draining`, so no ready key rests on it."""
        await self._leave(self._keys, [worker, _new_revision(), self._channel_prefix])

    async def publish(self, channel: str, message: bytes) -> int:
        """Returns how many subscribers got it."""
        return int(await self.redis.publish(self._channel_prefix + channel, message))

    async def listen(
        self, channels: Iterable[str], interval: float, patience: int
    ) -> AsyncGenerator[tuple[str, bytes] | None, None]:
        """Yields each message with its channel, and None after each `interval` without one.

        After `patience` silent intervals it pings, and after as many more it raises.
        """
        names = {(self._channel_prefix + name).encode(): name for name in channels}
        async with self.redis.pubsub() as subscription:
            await subscription.subscribe(*names)
            # Silence is counted, not timed. A process that was itself frozen would otherwise blame
            # Redis and unsubscribe, and an abort sent meanwhile would succeed without it.
            silent = 0
            while silent < 2 * patience:
                message = await subscription.get_message(timeout=interval)
                silent = 0 if message else silent + 1
                if silent == patience:
                    await subscription.ping()
                if message and message["type"] == "message":
                    yield names[message["channel"]], message["data"]
                else:
                    yield None
        raise TimeoutError("the subscription went silent")


def _new_revision() -> str:
    """Random, since a counter would come round again after Redis loses data."""
    return secrets.token_hex(8)
