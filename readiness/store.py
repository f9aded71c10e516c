"""A fleet's keys in Redis. Each read and each write is one script, and so atomic.

tidegate:<fleet>:state    hash: intent (JSON), epoch, revision, recovering_until
tidegate:<fleet>:reports  hash: worker id -> report (JSON)
tidegate:<fleet>:leases   sorted set: worker id, by the end of its lease
tidegate:<fleet>:ready    exists only while the fleet is ready; holds the time at which it expires
"""

import secrets

import orjson
from redis.asyncio import Redis

from readiness.changes import Snapshot
from readiness.records import Intent, parse_intent, parse_report
from readiness.rules import Write, can_decode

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
  if report then members[#members + 1] = {report, tostring(redis.call('ZSCORE', leases, id))} end
end
-- An intent that lists a broadcast's tensors is large, so it is sent only when it is news.
local intent = field('epoch') == ARGV[1] and 'same' or field('intent')
return {now, intent, field('revision'), field('recovering_until'), redis.call('GET', ready) or '', members}
"""

_WRITE = """
local read, fresh, channel, intent, epoch, recovering = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5], ARGV[6]
local id, report, applied, lease, may_join, decodes = ARGV[7], ARGV[8], ARGV[9], ARGV[10], ARGV[11], ARGV[12]
local ready_until = ARGV[13]
local current = field('revision') == read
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
    -- This worker may have been the last to justify the key, and its plan can't tell.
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
        self.prefix = f"tidegate:{fleet}:"
        # Channels are shared by a server's databases, which keys are not.
        self.channel_prefix = (
            f"{self.prefix}{redis.connection_pool.connection_kwargs.get('db', 0)}:"
        )
        self._keys = [self.prefix + name for name in ("state", "reports", "leases", "ready")]
        self._read, self._write, self._leave = (
            redis.register_script(_PRELUDE + script) for script in (_READ, _WRITE, _LEAVE)
        )
        self._last_read = Intent()

    async def read(self) -> Snapshot:
        intent = self._last_read
        now, stored, revision, recovering, ready, members = await self._read(
            self._keys, [intent.epoch]
        )
        if stored != b"same":
            intent = self._last_read = parse_intent(orjson.loads(stored)) if stored else Intent()
        reports = [
            (parse_report(orjson.loads(report)), int(float(lease))) for report, lease in members
        ]
        return Snapshot(
            intent=intent,
            reports={report.id: report for report, _ in reports},
            now=int(now),
            leases={report.id: lease for report, lease in reports},
            revision=revision.decode(),
            ready_until=int(ready or 0),
            recovering_until=int(recovering or 0),
        )

    async def write(self, write: Write) -> bool:
        """False if the fleet changed after it was read; a member's report is written even then."""
        intent, report = write.intent, write.report
        # Revisions are random, so that none comes round again after Redis loses data.
        arguments: list[str | bytes | int] = [
            write.revision,
            secrets.token_hex(8),
            self.channel_prefix,
        ]
        arguments += (
            [orjson.dumps(intent), intent.epoch, write.recovering_until] if intent else [""] * 3
        )
        if report:
            arguments += [report.id, orjson.dumps(report), report.epoch, write.lease_until]
            arguments += [int(write.may_join), int(can_decode(report))]
        else:
            arguments += [""] * 6
        arguments.append("" if write.ready_until is None else write.ready_until)
        return bool(await self._write(self._keys, arguments))

    async def leave(self, worker: str) -> None:
        """End a lease early. The worker has reported `draining`, so the ready key doesn't rest on it."""
        await self._leave(self._keys, [worker, secrets.token_hex(8), self.channel_prefix])
