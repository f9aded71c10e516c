"""A fleet's keys in Redis. Each read and each write is one script, and so atomic.

tidegate:<fleet>:state    hash: intent (JSON), epoch, revision, recovering_until
tidegate:<fleet>:reports  hash: worker id -> report (JSON)
tidegate:<fleet>:leases   sorted set: worker id, by the end of its lease
tidegate:<fleet>:ready    exists only while the fleet is ready, and holds its own expiry
tidegate:<fleet>:parts    hash: "<update id>:<index>" -> a part of the open update, with its list
tidegate:<fleet>:preparation  the last preparation (JSON)
tidegate:<fleet>:history      list: the last updates (JSON), the newest first
"""

import secrets
from collections.abc import AsyncGenerator, Iterable
from typing import cast

import orjson
from redis.asyncio import Redis
from redis.exceptions import (
    AskError,
    ClusterCrossSlotError,
    ClusterDownError,
    RedisError,
    ResponseError,
)

from readiness.changes import Snapshot
from readiness.records import (
    Intent,
    PastUpdate,
    Preparation,
    Report,
    as_json,
    parse_intent,
    parse_past_update,
    parse_preparation,
    parse_report,
)
from readiness.rules import Renewal, Write, keeps_the_fleet_ready

REDIS_ERRORS = (RedisError, OSError)
_ACL_WORDS = ("permission", "The user executing the script")
_ACL_RULES = "~tidegate:* &tidegate:* +@all -@dangerous -@admin"
_KEYS = ("state", "reports", "leases", "ready", "parts", "preparation", "history")

HISTORY_LENGTH = 100

_PRELUDE = f"""
local state, reports, leases, ready, parts, preparation, history = unpack(KEYS)
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local stored = redis.call('HMGET', state, 'epoch', 'revision', 'recovering_until')
local epoch_now, revision_now = stored[1] or '', stored[2] or ''
local function remember(entry)
  if entry == '' then return end
  if redis.call('LPUSH', history, entry) <= {HISTORY_LENGTH} then return end
  -- A trainer's stream of adapters must not push out what is known of the model's own weights.
  local of_adapters, oldest = 0, nil
  for _, each in ipairs(redis.call('LRANGE', history, 0, -1)) do
    if string.find(each, '"adapter":"', 1, true) then
      of_adapters, oldest = of_adapters + 1, each
    end
  end
  if of_adapters > {HISTORY_LENGTH // 2} then redis.call('LREM', history, -1, oldest) end
  redis.call('LTRIM', history, 0, {HISTORY_LENGTH - 1})
end
"""

# The number of commands here must not grow with the fleet, since each heartbeat runs it.
_READ = """
local known_epoch, known_members = ARGV[1], ARGV[2]
-- This is a write even when no lease has ended, so a replica refuses it and is found out.
if redis.call('ZREMRANGEBYSCORE', leases, '-inf', now) > 0 then
  for _, id in ipairs(redis.call('HKEYS', reports)) do
    if not redis.call('ZSCORE', leases, id) then redis.call('HDEL', reports, id) end
  end
end
-- A member comes or changes only with the revision, and one that goes lowers the count.
local members = revision_now .. ' ' .. redis.call('ZCARD', leases)
local listed = {}
if members ~= known_members then
  listed = {
    redis.call('ZRANGE', leases, 0, -1, 'WITHSCORES'),
    redis.call('HGETALL', reports),
    redis.call('GET', preparation) or '',
  }
end
-- An intent that lists a broadcast's tensors is large, so it is sent only when it has changed.
local intent = epoch_now == known_epoch and 'same' or redis.call('HGET', state, 'intent') or ''
local ready_until = redis.call('GET', ready) or ''
return {now, intent, revision_now, stored[3] or '', ready_until, members, listed}
"""

_WRITE = """
local revision_read, fresh, channel = ARGV[1], ARGV[2], ARGV[3]
local intent, epoch, recovering = ARGV[4], ARGV[5], ARGV[6]
local lease_until, ready_until, own = ARGV[7], ARGV[8], ARGV[9] == '1'
local last_part, whole_part, past_update = ARGV[10], ARGV[11], ARGV[12]
local keeps_ready_key = ARGV[13] == '1'
local current = revision_now == revision_read
if intent ~= '' then
  if not current then return 0 end
  if whole_part ~= '' then redis.call('HSET', parts, last_part, whole_part) end
  if last_part == '' then redis.call('DEL', parts) end
  if not keeps_ready_key then redis.call('DEL', ready) end
  redis.call('HSET', state, 'intent', intent, 'epoch', epoch, 'revision', fresh)
  if recovering ~= '0' then redis.call('HSET', state, 'recovering_until', recovering) end
  remember(past_update)
  redis.call('PUBLISH', channel .. 'intent', epoch)
  return 1
end
-- Only a worker itself knows that its report is the newest, whatever has changed since it read.
if not current and not own then return 0 end
for at = 14, #ARGV, 5 do
  local id, report, applied = ARGV[at], ARGV[at + 1], tonumber(ARGV[at + 2])
  local may_join, serves = ARGV[at + 3] == '1', ARGV[at + 4] == '1'
  local member = tonumber(redis.call('ZSCORE', leases, id) or 0) > now
  if not member and not (may_join and applied == (tonumber(epoch_now) or 0)) then return 0 end
  local before = redis.call('HGET', reports, id)
  if not member or before ~= report then
    redis.call('HSET', reports, id, report)
    redis.call('HSET', state, 'revision', fresh)
    -- This may have been the last worker that served, and we may not get to the ready key below.
    -- To be safe the key goes, and is set again if it should be.
    local stops = member and before and not serves and cjson.decode(before).state == 'serving'
    if stops and not (own and current) then redis.call('DEL', ready) end
    redis.call('PUBLISH', channel .. 'reports', id)
  end
  redis.call('ZADD', leases, lease_until, id)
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

_PREPARE = """
local revision_read, fresh, channel, record, past_update = unpack(ARGV)
if revision_now ~= revision_read then return 0 end
redis.call('SET', preparation, record)
redis.call('HSET', state, 'revision', fresh)
remember(past_update)
redis.call('PUBLISH', channel .. 'intent', epoch_now)
return 1
"""

_RESTORE_HISTORY = """
if redis.call('LLEN', history) ~= tonumber(ARGV[1]) then return 0 end
redis.call('DEL', history)
redis.call('RPUSH', history, unpack(ARGV, 2))
return 1
"""

_LEAVE = """
redis.call('ZREM', leases, ARGV[1])
redis.call('HDEL', reports, ARGV[1])
redis.call('HSET', state, 'revision', ARGV[2])
redis.call('PUBLISH', ARGV[3] .. 'reports', ARGV[1])
"""

# Each gateway listens on one channel whose name begins so, for replies to its aborts.
GATEWAY_INBOX = "aborted:"


class Store:
    def __init__(self, redis: Redis, fleet: str, *, brief: bool = False) -> None:
        """With `brief`, a read leaves out the leases if no member has come, gone or changed."""
        self.redis = redis
        self.fleet = fleet
        self._brief = brief
        prefix = f"tidegate:{fleet}:"
        self._keys = [prefix + name for name in _KEYS]
        self._parts_key = prefix + "parts"
        self._history_key = prefix + "history"
        # A server's databases share its channels, so two fleets of one name would hear each other.
        database = redis.connection_pool.connection_kwargs.get("db", 0)
        self._channel_prefix = f"{prefix}{database}:"
        self._read = redis.register_script(_PRELUDE + _READ)
        self._write = redis.register_script(_PRELUDE + _WRITE)
        self._prepare = redis.register_script(_PRELUDE + _PREPARE)
        self._restore_history = redis.register_script(_PRELUDE + _RESTORE_HISTORY)
        self._leave = redis.register_script(_PRELUDE + _LEAVE)
        self._last_intent = Intent()
        self._last_members: tuple[bytes, dict[str, Report], Preparation | None] = (b"", {}, None)
        self._parsed: dict[bytes, Report] = {}

    async def read(self) -> Snapshot:
        intent = self._last_intent
        known_members, reports, preparation = self._last_members
        reply = await self._read(self._keys, [intent.epoch, known_members if self._brief else ""])
        now, stored_intent, revision, recovering_until, ready_until, members, listed = reply
        if stored_intent != b"same":
            intent = parse_intent(orjson.loads(stored_intent)) if stored_intent else Intent()
            self._last_intent = intent
        leases: dict[str, int] = {}
        if listed:
            lease_list, report_list, stored_preparation = listed
            reports, leases = self._parse_members(lease_list, report_list)
            preparation = parse_preparation(stored_preparation) if stored_preparation else None
            self._last_members = (members, reports, preparation)
        return Snapshot(
            intent=intent,
            reports=reports,
            now=int(now),
            leases=leases,
            revision=revision.decode(),
            ready_until=int(ready_until or 0),
            recovering_until=int(recovering_until or 0),
            preparation=preparation,
        )

    def _parse_members(
        self, lease_list: list[bytes], report_list: list[bytes]
    ) -> tuple[dict[str, Report], dict[str, int]]:
        """Redis gives each as a flat list of ids and values. Most reports are as they were."""
        stored_reports = dict(zip(report_list[::2], report_list[1::2], strict=True))
        parsed = {}
        reports = {}
        leases = {}
        for id, lease_until in zip(lease_list[::2], lease_list[1::2], strict=True):
            stored = stored_reports.get(id)
            if stored:
                report = self._parsed.get(stored) or parse_report(orjson.loads(stored))
                parsed[stored] = report
                reports[report.id] = report
                leases[report.id] = int(float(lease_until))
        self._parsed = parsed
        return reports, leases

    async def write(self, write: Write) -> bool:
        """False if the fleet changed after it was read; a member's report is written even then."""
        arguments: list[str | bytes | int] = [write.revision, _new_revision(), self._channel_prefix]
        past_update = as_json(write.for_history) if write.for_history else b""
        if write.preparation:
            arguments += [as_json(write.preparation), past_update]
            return bool(await self._prepare(self._keys, arguments))
        if write.intent:
            arguments += [as_json(write.intent), write.intent.epoch, write.recovering_until]
        else:
            arguments += [""] * 3
        arguments += [write.lease_until, "" if write.ready_until is None else write.ready_until]
        arguments.append(int(write.report is not None))
        arguments += [_last_part_field(write.intent), write.whole_part, past_update]
        arguments.append(int(write.keeps_ready_key))
        own = [Renewal(write.report, write.may_join)] if write.report else []
        for renewal in own or write.renewals:
            report = renewal.report
            arguments += [report.id, as_json(report), report.epoch]
            arguments += [int(renewal.may_join), int(keeps_the_fleet_ready(report))]
        return bool(await self._write(self._keys, arguments))

    async def read_part(self, update: int, index: int) -> bytes | None:
        """A part that is stored apart from the intent. None if Redis has lost it."""
        return cast("bytes | None", await self.redis.hget(self._parts_key, f"{update}:{index}"))

    async def read_history(self) -> list[PastUpdate]:
        """The newest first."""
        entries = cast("list[bytes]", await self.redis.lrange(self._history_key, 0, -1))
        return [parse_past_update(entry) for entry in entries]

    async def restore_history(self, entries: Iterable[PastUpdate], stored_length: int) -> bool:
        """False if the stored history has grown since it was read."""
        arguments: list[int | bytes] = [stored_length, *map(as_json, entries)]
        return bool(await self._restore_history(self._keys, arguments))

    async def count_gateways(self) -> int:
        """Counting those who hear a message would also count an operator who only watches."""
        return len(await self.channels_beginning(GATEWAY_INBOX))

    async def channels_beginning(self, start: str) -> list[str]:
        """Those on which someone listens."""
        names = await self.redis.pubsub_channels(f"{self._channel_prefix}{start}*")
        return [cast(bytes, name).decode().removeprefix(self._channel_prefix) for name in names]

    async def reconnect(self) -> None:
        """Drop every connection, so that the next ones reach whatever the address now means."""
        await self.redis.connection_pool.disconnect()

    async def leave(self, worker: str) -> None:
        """End a lease early. The worker has reported `draining`, so no ready key rests on it."""
        await self._leave(self._keys, [worker, _new_revision(), self._channel_prefix])

    async def publish(self, channel: str, message: bytes) -> None:
        await self.redis.publish(self._channel_prefix + channel, message)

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


def is_from_cluster(error: Exception) -> bool:
    return isinstance(error, AskError | ClusterCrossSlotError | ClusterDownError)


def is_from_replica(error: Exception) -> bool:
    # Redis 6.2 wraps an error from inside a script, so only its words tell what it was.
    return isinstance(error, ResponseError) and "read only" in str(error)


def explain(error: Exception) -> str:
    """The cause, and what to do about it where Redis's own words don't say."""
    cause = str(error).partition(" script: ")[0] or type(error).__name__
    if is_from_cluster(error):
        return f"Redis is in cluster mode, which is not supported; use one primary ({cause})"
    if isinstance(error, ResponseError) and any(word in cause for word in _ACL_WORDS):
        return f"{cause}; Redis's user needs the rules {_ACL_RULES}"
    return cause


def _last_part_field(intent: Intent | None) -> str:
    """Empty if no update is open. The stored parts are then of no more use."""
    update = intent.update if intent else None
    return f"{update.id}:{len(update.parts) - 1}" if update else ""


def _new_revision() -> str:
    """Random, since a counter would come round again after Redis loses data."""
    return secrets.token_hex(8)
