"""The store's keys in Redis, and the one script that reads and changes them.

tidegate:<fleet>:stored:v1:records  hash: each record by its key, with "<key>:parent" and
                                    "<key>:children"; and "bytes", the size of them all
tidegate:<fleet>:stored:v1:ends     sorted set: the records that have no child, by when each ends

The records form trees. A leaf is a response, and its ancestors are the blocks of its conversation.
Only a record with no child is ever dropped, so a response never loses a part of its conversation.

Redis runs nothing else meanwhile, not even a heartbeat, so one call handles only so many records.

Episodes count against the same cap, and never give way. Their part is in episode_script.py.
"""

from gateway.api.stored import episode_script

# A release that changes the records' form changes this, and then doesn't see the older ones.
_VERSION = "v1"

RESPONSE = b"r"  # the first letter of a key
BLOCK = b"b"
RECORDS_PER_CALL = 32
RECORD_OVERHEAD = 400  # about what Redis needs for a record, besides its value

# What a write returns.
WRITTEN = 1
NO_PARENT = 0
CALL_AGAIN = -1
FULL = episode_script.FULL


def keys_of(fleet: str) -> list[str]:
    own = [f"tidegate:{fleet}:stored:{_VERSION}:{name}" for name in ("records", "ends")]
    return own + episode_script.keys_of(fleet)


SCRIPT = f"""
local records, ends = KEYS[1], KEYS[2]
local lifetime, capacity = tonumber(ARGV[2]), tonumber(ARGV[3])
local FIRST = 4  -- of an action's own arguments
local CALL_AGAIN = {CALL_AGAIN}
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local used = tonumber(redis.call('HGET', records, 'bytes') or 0)
local drops_left = {4 * RECORDS_PER_CALL}

-- A Redis that evicts keys may have taken one of the two.
if used > 0 and redis.call('EXISTS', ends) == 0 then
  redis.call('UNLINK', records)
  used = 0
end
local used_before = used
{episode_script.ACCOUNTS}
local function fits()
  return used + episode_bytes <= capacity
end

local function has(key)
  return redis.call('HEXISTS', records, key) == 1
end

local function is_live(key)
  return tonumber(redis.call('ZSCORE', ends, key) or 0) > now and has(key)
end

local function drop(key)
  local size = redis.call('HSTRLEN', records, key)
  if size > 0 then
    local parent = redis.call('HGET', records, key .. ':parent')
    redis.call('HDEL', records, key, key .. ':parent', key .. ':children')
    used = used - size - {RECORD_OVERHEAD}
    if parent and redis.call('HINCRBY', records, parent .. ':children', -1) == 0 then
      redis.call('ZADD', ends, 0, parent)
    end
  end
  redis.call('ZREM', ends, key)
end

-- Drops the oldest records while they are too many or have ended by `time`. True when done.
local function tidy(time)
  while drops_left > 0 do
    local oldest = redis.call('ZRANGE', ends, 0, 0, 'WITHSCORES')
    if #oldest == 0 or (fits() and tonumber(oldest[2]) > time) then return true end
    drop(oldest[1])
    drops_left = drops_left - 1
  end
  return false
end

local function make_room()
  return fits() or tidy(-1)
end

-- If no gateway is left to tidy up, Redis removes everything when the last record ends.
local function keep_keys()
  local ttl = math.max(lifetime, redis.call('PTTL', records))
  redis.call('PEXPIRE', records, ttl)
  redis.call('PEXPIRE', ends, ttl)
end

local function add(key, value, parent)
  if redis.call('HSETNX', records, key, value) == 0 then
    if key:sub(1, 1) == '{BLOCK.decode()}' then return end  -- the same key, so the same bytes
    drop(key)
    redis.call('HSET', records, key, value)
  end
  used = used + #value + {RECORD_OVERHEAD}
  redis.call('ZADD', ends, now + lifetime, key)
  if parent ~= '' then
    redis.call('HSET', records, key .. ':parent', parent)
    redis.call('HINCRBY', records, parent .. ':children', 1)
    redis.call('ZREM', ends, parent)
  end
end

local actions = {{}}

-- Takes a response's size, a parent's key, and then the key and value of each descendant in turn.
function actions.write()
  if episode_bytes + ARGV[FIRST] > capacity then return {FULL} end
  if not make_room() then return CALL_AGAIN end
  local parent = ARGV[FIRST + 1]
  if parent ~= '' and not has(parent) then return {NO_PARENT} end
  for index = FIRST + 2, #ARGV, 2 do
    add(ARGV[index], ARGV[index + 1], parent)
    parent = ARGV[index]
  end
  keep_keys()
  make_room()
  return {WRITTEN}
end

-- Takes a line of descent as keys of one length, joined. Returns how many of the first are there.
function actions.count_held()
  local keys, length = ARGV[FIRST], tonumber(ARGV[FIRST + 1])
  local low, high = 0, math.floor(#keys / length)
  while low < high do
    local middle = math.floor((low + high) / 2)
    if has(keys:sub(middle * length + 1, (middle + 1) * length)) then
      low = middle + 1
    else
      high = middle
    end
  end
  return low
end

-- Takes a key and a count. Returns the values of it and its ancestors, and then the next one's key.
function actions.read()
  local key, found = ARGV[FIRST], {{}}
  local is_response = key:sub(1, 1) == '{RESPONSE.decode()}'
  if not (is_response and is_live or has)(key) then return found end
  while key and #found < tonumber(ARGV[FIRST + 1]) do
    local record = redis.call('HMGET', records, key, key .. ':parent')
    found[#found + 1] = record[1]
    key = record[2]
  end
  found[#found + 1] = key or ''
  return found
end

-- Takes keys of responses, and returns their first lines, up to one that is missing. Their time
-- starts again.
function actions.use_first_lines()
  local found, size = {{}}, 0
  for index = FIRST, #ARGV do
    if not is_live(ARGV[index]) then break end
    local value = redis.call('HGET', records, ARGV[index])
    found[#found + 1] = value:sub(1, value:find('\\n', 1, true) - 1)
    redis.call('ZADD', ends, now + lifetime, ARGV[index])
    size = size + #value
    if size > 1000000 then break end
  end
  keep_keys()
  return found
end

function actions.delete()
  if not is_live(ARGV[FIRST]) then return 0 end
  drop(ARGV[FIRST])
  return 1
end

-- Returns the bytes in use.
function actions.tidy()
  return #drop_episodes(now) == 0 and tidy(now) and used + episode_bytes or CALL_AGAIN
end
{episode_script.ACTIONS}
local result = actions[ARGV[1]]()
if used ~= used_before then
  if used > 0 then redis.call('HSET', records, 'bytes', used) else redis.call('UNLINK', records) end
end
return result
"""
