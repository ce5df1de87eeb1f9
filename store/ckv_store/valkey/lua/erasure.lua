-- Removing one user's events, by the rules of embedded/erasure.py.
-- ARGV begins: mark, salt (empty if the events may come back), a random digest.
local SALT, FRESH_DIGEST = ARGV[2], ARGV[3]

local function remove(records, erased_at)
  local seq = tonumber(call('HGET', HEAD, 'seq')) or 0
  local load_test = call('ZSCORE', IDLE, MARK)
  for _, record in ipairs(records) do
    local given, text, id = parts(record)
    call('ZREM', EVENTS, record)
    call('HDEL', IDS, id)
    if erased_at and given == NO_TIME then
      call('HSET', TOMBSTONES, id_mark(SALT, id), '')
    elseif erased_at and time_of(given) > erased_at then
      call('HSET', TOMBSTONES, id_mark(SALT, id), '', content_mark(SALT, given, text), '')
    end
  end
  local oldest = call('ZRANGE', EVENTS, 0, 0)[1]
  local emptied = #records > 0 and not oldest
  if emptied then
    call('DEL', HEAD)
    call('ZREM', USERS, MARK)
    call('ZREM', IDLE, MARK)
  elseif #records > 0 then -- A head that no cached or saved state has, or can reach.
    seq = seq + 1
    call('HSET', HEAD, 'seq', whole(seq), 'floor', whole(seq), 'digest', FRESH_DIGEST)
    call('ZADD', USERS, whole(time_of(oldest)), MARK)
  end
  if erased_at or (emptied and not load_test) then
    local buried_seq, erased = tombstone()
    erased = erased_at and math.max(erased_at, erased or erased_at) or erased
    call('HSET', TOMBSTONES, MARK, whole(math.max(seq, buried_seq)) .. ' ' .. (erased and whole(erased) or ''))
  end
  call('DEL', CODES, PROMPT)
  return #records
end

-- Then: the upper bound, the most to remove, and a time since which the user must have been idle, if any.
local function remove_oldest()
  local clock = tonumber(call('HGET', HEAD, 'clock')) or 0
  if ARGV[6] ~= '' and clock > tonumber(ARGV[6]) then
    return 0
  end
  local records = call('ZRANGE', EVENTS, '-', ARGV[4], 'BYLEX', 'LIMIT', 0, ARGV[5])
  return remove(records, SALT ~= '' and math.max(now(), clock) or nil)
end

-- Then: distinct event ids.
local function remove_named()
  local records = {}
  for n = 4, #ARGV do
    local place = call('HGET', IDS, ARGV[n])
    if place then
      records[#records + 1] = record_at(place)
    end
    if SALT ~= '' then
      call('HSET', TOMBSTONES, id_mark(SALT, ARGV[n]), '')
    end
  end
  return remove(records, SALT ~= '' and SOME_EVENTS or nil)
end
