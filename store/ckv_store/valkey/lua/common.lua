-- Precedes every script. One for a user gets these keys, and the user's mark as its first argument.
local HEAD, EVENTS, IDS, CODES, PROMPT, USERS, IDLE, TOMBSTONES = unpack(KEYS)
local MARK = ARGV[1]

local call = redis.call -- Valkey has this name too, and Redis has no other.
local NO_TIME = string.rep('\0', 8)
local SOME_EVENTS = -2 ^ 62

local function whole(number)
  return string.format('%.0f', number)
end

local function now()
  local time = call('TIME')
  return time[1] * 1e6 + time[2]
end

-- Numbers here are doubles. They hold the present exactly, and far times well enough to compare with it.
local function time_of(bytes)
  local high, low = struct.unpack('>I4I4', bytes)
  return (high - 2 ^ 30) * 2 ^ 32 + low
end

local function sortable(time)
  return struct.pack('>I4I4', math.floor(time / 2 ^ 32) + 2 ^ 30, time % 2 ^ 32)
end

-- A record's given time, its item and type, and its event id: see records.py.
local function parts(record)
  return record:sub(23, 30), record:match('^(.*)\255(.*)$', 31)
end

local function record_at(place)
  return call('ZRANGE', EVENTS, '[' .. place, '+', 'BYLEX', 'LIMIT', 0, 1)[1]
end

-- The user's last sequence number, and the time of their deletion, or nil.
local function tombstone()
  local seq, time = (call('HGET', TOMBSTONES, MARK) or '0 '):match('^(%d+) (.*)$')
  return tonumber(seq), tonumber(time)
end

-- These two are as in marks.py.
local function id_mark(salt, identity)
  return salt:sub(1, 4) .. redis.sha1hex(salt .. identity):sub(1, 28)
end

local function content_mark(salt, given, text)
  return id_mark(salt, '\255' .. given .. text)
end
