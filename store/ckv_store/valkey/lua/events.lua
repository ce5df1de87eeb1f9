-- Reading and appending one user's events.

-- The records after the sequence number `known`, if there are at most `most`. Very late ones may be missing.
local function since(seq, known, most, late)
  local behind, found = seq - known, {}
  if behind <= 0 or behind > most then
    return found
  end
  for _, depth in ipairs({ behind, behind + late }) do
    found = {}
    for _, record in ipairs(call('ZRANGE', EVENTS, -depth, -1)) do
      if struct.unpack('>I6', record, 9) > known then
        found[#found + 1] = record
      end
    end
    if #found == behind then
      break
    end
  end
  return found
end

-- ARGV: mark, known seq, most behind, how late.
local function look()
  local head = call('HMGET', HEAD, 'seq', 'digest')
  local seq = tonumber(head[1]) or 0
  return { seq, head[2] or '', since(seq, tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])) }
end

-- ARGV: as for `look`; user id, salt (empty for a load test); and for each event its given time, item and
-- type, id, and whether the sender chose that id.
local function append()
  local before, salt = look(), ARGV[6]
  local buried_seq, erased = tombstone()
  local first = before[1] > 0 and before[1] or buried_seq
  local seq, digest, statuses, oldest = first, before[2], {}, math.huge
  -- It never steps back for a user, even if a replica with a slower clock takes over.
  local clock = math.max(now(), tonumber(call('HGET', HEAD, 'clock')) or 0, (erased or 0) + 1)
  local received = sortable(clock)

  local function is_erased(given, text, id, named)
    if given ~= NO_TIME and time_of(given) <= erased then
      return true
    end
    local mark = named and id_mark(salt, id) or content_mark(salt, given, text)
    return call('HEXISTS', TOMBSTONES, mark) == 1
  end

  for n = 7, #ARGV, 4 do
    local given, text, id = ARGV[n], ARGV[n + 1], ARGV[n + 2]
    local place, status = call('HGET', IDS, id), 'A'
    if erased and is_erased(given, text, id, ARGV[n + 3] == '1') then
      status = 'E'
    elseif place then
      local item = text:match('^(.*\255)')
      status = record_at(place):sub(31, 30 + #item) == item and 'D' or 'C'
    else
      seq = seq + 1
      place = ((given == NO_TIME or time_of(given) > clock) and received or given) .. struct.pack('>I6', seq)
      call('ZADD', EVENTS, 0, place .. received .. given .. text .. '\255' .. id)
      call('HSET', IDS, id, place)
      digest = redis.sha1hex(digest .. place .. text):sub(1, 32)
      oldest = math.min(oldest, time_of(place))
    end
    statuses[#statuses + 1] = status
  end

  if seq == first then
    -- WAIT looks only at this connection's last write. Without one, a retry would be acknowledged as a
    -- duplicate of an event that no replica has.
    call('HSET', TOMBSTONES, '', '')
  else
    if before[1] == 0 then
      call('HSET', HEAD, 'id', ARGV[5], 'floor', whole(first + 1))
    end
    call('HSET', HEAD, 'seq', whole(seq), 'digest', digest, 'clock', whole(clock))
    call('ZADD', USERS, 'LT', whole(oldest), MARK)
    if salt == '' then
      call('ZADD', IDLE, whole(clock), MARK)
    end
  end
  return { before[1], before[2], before[3], table.concat(statuses), first, clock, digest }
end

-- ARGV: mark, upper bound, count. The head, and records from the newest down.
local function page()
  local head = call('HMGET', HEAD, 'seq', 'digest', 'floor')
  local records = call('ZRANGE', EVENTS, ARGV[2], '-', 'BYLEX', 'REV', 'LIMIT', 0, ARGV[3])
  return { tonumber(head[1]) or 0, head[2] or '', head[3] or '', records }
end

-- Part of a user from another store. Returns how many events they now have.
-- ARGV: mark; user id; whether to start afresh; whether it is a load test; seq (empty until the last part),
-- digest, floor and clock; and records.
local function copy()
  if ARGV[3] == '1' then
    call('UNLINK', HEAD, EVENTS, IDS)
    call('ZREM', USERS, MARK)
    call('ZREM', IDLE, MARK)
  end
  for n = 9, #ARGV do
    local _, _, id = parts(ARGV[n])
    call('ZADD', EVENTS, 0, ARGV[n])
    call('HSET', IDS, id, ARGV[n]:sub(1, 14))
  end
  if ARGV[9] then
    call('HSET', HEAD, 'id', ARGV[2])
    call('ZADD', USERS, 'LT', whole(time_of(ARGV[9])), MARK)
  end
  if ARGV[5] ~= '' then
    call('HSET', HEAD, 'seq', ARGV[5], 'digest', ARGV[6], 'floor', ARGV[7], 'clock', ARGV[8])
    if ARGV[4] == '1' then
      call('ZADD', IDLE, ARGV[8], MARK)
    end
  end
  return call('ZCARD', EVENTS)
end
