"""The episodes' keys in Redis, and their part of the store's script.

tidegate:<fleet>:episodes:v1:sizes        hash: each episode's bytes by its tag, and "bytes" of all
tidegate:<fleet>:episodes:v1:ends         sorted set: the tags, by when each ends unless it is used
tidegate:<fleet>:episodes:v1:ends:<tag>   hash: one episode, so Redis can only evict it whole

An episode's hash has its terms and counters, and for each call:

call:<number>          its name, and how many pieces its tokens and its details have
key:<key>              its name and its note
<name>, <name>:<n>     the pieces of its tokens, from the last
<piece>:before         the piece before that one, which may be its parent's last
<name>:details:<n>     the pieces of all else
<name>:state           whether it was abandoned; written last, so it marks a whole call

Each script call moves only so many bytes, since Redis serves no heartbeat meanwhile.
"""

# A release that changes an episode's form changes this, and then doesn't see the older ones.
_VERSION = "v1"

FIELD_OVERHEAD = 100  # about what Redis needs for a field, besides its value
FIELDS_PER_CALL = 128
BYTES_PER_CALL = 128_000
RECORDED = b"recorded"
ABANDONED = b"abandoned"

# What an action may return in place of its result. They go on from those in script.py.
DONE = 1
FULL = -2
MISSING = -3
DAMAGED = -4
OTHER_SERVER = -5
OVER_BUDGET = -6
NOT_ALLOWED = -7

_SHARE_FOR_NEW_EPISODES = 0.9  # the rest of the store is for those that have begun
_GRACE_MS = 600_000  # Redis frees an expired key in one go, so gateways get there first


def keys_of(fleet: str) -> list[str]:
    return [f"tidegate:{fleet}:episodes:{_VERSION}:{name}" for name in ("sizes", "ends")]


# The responses' part builds on this.
ACCOUNTS = """
local episode_sizes, episode_ends = KEYS[3], KEYS[4]

-- If Redis has evicted one of the two, each episode enters itself again at its next use.
if redis.call('EXISTS', episode_sizes, episode_ends) == 1 then
  redis.call('UNLINK', episode_sizes, episode_ends)
end
local episode_bytes = tonumber(redis.call('HGET', episode_sizes, 'bytes') or 0)

local function set_size(tag, size)
  local change = size - (redis.call('HGET', episode_sizes, tag) or 0)
  if change == 0 then return end
  episode_bytes = episode_bytes + change
  redis.call('HSET', episode_sizes, tag, size, 'bytes', episode_bytes)
  if size == 0 then redis.call('HDEL', episode_sizes, tag) end
  if episode_bytes == 0 then redis.call('UNLINK', episode_sizes) end
end

-- A Redis that is out of memory refuses a script whose first write may take more. So here and in
-- `mark_used` one that can't comes first, and episodes can still be read and deleted.
local function drop_episode(tag)
  local existed = redis.call('UNLINK', episode_ends .. ':' .. tag)
  redis.call('ZREM', episode_ends, tag)
  set_size(tag, 0)
  return existed
end

-- Drops a few of those that would end by `time`, and returns their tags.
local function drop_episodes(time)
  local tags = redis.call('ZRANGEBYSCORE', episode_ends, 0, time, 'LIMIT', 0, 8)
  for _, tag in ipairs(tags) do drop_episode(tag) end
  return tags
end
"""

# Each action takes a tag and the milliseconds for which an unused episode lasts, and then its own.
ACTIONS = f"""
local tag, idle_ms, OWN = ARGV[FIRST], ARGV[FIRST + 1], FIRST + 2
local episode = episode_ends .. ':' .. (tag or '')

-- A Redis that has restarted, or a replica that has taken over, may lack the last calls, and
-- nothing in its data would show that. The embedded Redis has no INFO, and keeps nothing.
local function server_id()
  local info = redis.pcall('INFO', 'server')
  if type(info) == 'string' then return info:match('run_id:(%x+)') or '' end
  if tostring(info.err):lower():find('unknown') then return '' end
end

local function keep(key)
  redis.call('PEXPIRE', key, math.max(idle_ms + {_GRACE_MS}, redis.call('PTTL', key)))
end

local function mark_used()
  keep(episode)
  set_size(tag, tonumber(redis.call('HGET', episode, 'bytes')))
  redis.call('ZADD', episode_ends, now + idle_ms, tag)
  keep(episode_sizes)
  keep(episode_ends)
end

local function add_field(field, value)
  if redis.call('HSET', episode, field, value) == 1 then
    redis.call('HINCRBY', episode, 'fields', 1)
    redis.call('HINCRBY', episode, 'bytes', #value + {FIELD_OVERHEAD})
  end
end

-- Makes an action that runs only on an episode that is there, and whole.
local function on_episode(action)
  return function()
    local fields = redis.call('HLEN', episode)
    if fields == 0 or tonumber(redis.call('ZSCORE', episode_ends, tag) or now + 1) <= now then
      drop_episode(tag)
      return {MISSING}
    end
    local expected = redis.call('HMGET', episode, 'fields', 'server')
    if tonumber(expected[1] or 0) ~= fields then return {DAMAGED} end
    local server = server_id()
    if not server then return {NOT_ALLOWED} end
    if expected[2] ~= server then
      redis.call('HSET', episode, 'server', 'lost')  -- for good, even if the first comes back
      return {OTHER_SERVER}
    end
    return action()
  end
end

-- Takes its terms.
function actions.create_episode()
  if redis.call('EXISTS', episode) == 1 then return {DONE} end
  local server = server_id()
  if not server then return {NOT_ALLOWED} end
  local size = #ARGV[OWN] + 10 * {FIELD_OVERHEAD}
  if episode_bytes + size > capacity * {_SHARE_FOR_NEW_EPISODES} then return {FULL} end
  redis.call(
    'HSET', episode, 'terms', ARGV[OWN], 'began', now, 'calls', 0, 'spent', 0,
    'server', server, 'bytes', size, 'fields', 7
  )
  mark_used()
  make_room()
  return {DONE}
end

actions.check_episode = on_episode(function() return {DONE} end)

-- Returns its terms, its calls, their output tokens, its age, and the bytes that are left.
-- Later reads write nothing, since a persistent Redis waits for its disk at each write.
actions.open_episode = on_episode(function()
  mark_used()
  local values = redis.call('HMGET', episode, 'terms', 'calls', 'spent', 'began')
  return {{values[1], values[2], values[3], now - values[4], capacity - episode_bytes}}
end)

-- Takes fields. Returns the index and the value of the first that is there.
actions.find_field = on_episode(function()
  for index = OWN, #ARGV do
    local value = redis.call('HGET', episode, ARGV[index])
    if value then return {{index - OWN, value}} end
  end
  return {{}}
end)

-- Takes fields. Returns the values of as many of the first as one call may.
actions.read_fields = on_episode(function()
  local found, size = {{}}, 0
  for index = OWN, #ARGV do
    local value = redis.call('HGET', episode, ARGV[index])
    if not value then return {DAMAGED} end
    found[#found + 1] = value
    size = size + #value
    if size >= {BYTES_PER_CALL} then break end
  end
  return found
end)

-- Takes a piece of tokens. Returns it and some of those before it, and then the next one's field.
actions.read_tokens = on_episode(function()
  local piece, found, size = ARGV[OWN], {{}}, 0
  while piece ~= '' and size < {BYTES_PER_CALL} and #found < {FIELDS_PER_CALL} do
    local values = redis.call('HMGET', episode, piece, piece .. ':before')
    if not (values[1] and values[2]) then return {DAMAGED} end
    found[#found + 1] = values[1]
    size = size + #values[1]
    piece = values[2]
  end
  found[#found + 1] = piece
  return found
end)

-- Takes a call's name, its output tokens, the episode's budget, the bytes that are still to come,
-- its entry if this is its last write, and then fields and values.
actions.write_call = on_episode(function()
  local state, tokens = ARGV[OWN] .. ':state', ARGV[OWN + 1]
  local budget, size, entry = tonumber(ARGV[OWN + 2]), ARGV[OWN + 3], ARGV[OWN + 4]
  if redis.call('HEXISTS', episode, state) == 1 then return {DONE} end
  if budget > 0 and redis.call('HGET', episode, 'spent') + tokens > budget then
    return {OVER_BUDGET}
  end
  if episode_bytes + size > capacity then return {FULL} end
  if not make_room() then return CALL_AGAIN end
  for index = OWN + 5, #ARGV, 2 do add_field(ARGV[index], ARGV[index + 1]) end
  if entry ~= '' then
    add_field('call:' .. string.format('%d', redis.call('HINCRBY', episode, 'calls', 1)), entry)
    redis.call('HINCRBY', episode, 'spent', tokens)
    add_field(state, '{RECORDED.decode()}')
  end
  mark_used()
  make_room()
  return {DONE}
end)

-- Takes a call's name.
actions.abandon_call = on_episode(function()
  local state = ARGV[OWN] .. ':state'
  if redis.call('HEXISTS', episode, state) == 1 then add_field(state, '{ABANDONED.decode()}') end
  return {DONE}
end)

function actions.delete_episode()
  return drop_episode(tag)
end

-- Takes an empty tag, and milliseconds. Returns the tags of some that were unused for that long.
function actions.delete_unused_episodes()
  return drop_episodes(now + idle_ms - ARGV[OWN])
end
"""
