-- The steps of merges.py, by the rules of embedded/merging.py.
local OUTBOX, OUTGOING, GUESTS, RECEIPT = unpack(KEYS, 9)
local MOVED = '0 ' -- On the mark of an event that was merged into another user, and not deleted.
local RECEIPT_SECONDS = 7 * 86400

local function marks_of(salt, given, text, id)
  return { id_mark(salt, id), given ~= NO_TIME and content_mark(salt, given, text) or nil }
end

local function set_tombstone(seq, time)
  local buried_seq, erased = tombstone()
  time = math.max(time, erased or time)
  call('HSET', TOMBSTONES, MARK, whole(math.max(seq, buried_seq)) .. ' ' .. whole(time))
end

-- How many events the user has, and their outbox or nothing. This one writes, so that WAIT covers the outbox.
local function outbox()
  local box = call('HMGET', OUTBOX, 'token', 'to', 'time', 'salt', 'erased')
  if box[1] then
    call('HSET', OUTBOX, 'token', box[1])
    box[6], box[7] = call('HGETALL', GUESTS), call('ZRANGE', OUTGOING, 0, -1)
  end
  return { call('ZCARD', EVENTS), box[1] and box or {} }
end

-- Puts the user's events in their outbox, if it is free and they are not too many.
-- ARGV: mark, salt, whether it is a load test, token, the account's id, the most events.
local function detach()
  local count = call('ZCARD', EVENTS)
  if count == 0 or count > tonumber(ARGV[6]) or call('EXISTS', OUTBOX) == 1 then
    return outbox()
  end
  local head = call('HMGET', HEAD, 'seq', 'clock')
  if ARGV[3] == '0' then
    for _, record in ipairs(call('ZRANGE', EVENTS, 0, -1)) do
      for _, mark in ipairs(marks_of(ARGV[2], parts(record))) do
        call('HSETNX', TOMBSTONES, mark, MOVED)
      end
    end
    set_tombstone(tonumber(head[1]), SOME_EVENTS)
  end
  local time = whole(math.max(now(), tonumber(head[2])))
  call('HSET', OUTBOX, 'token', ARGV[4], 'to', ARGV[5], 'time', time, 'salt', ARGV[2])
  call('HSET', OUTBOX, 'erased', whole(select(2, tombstone()) or SOME_EVENTS)) -- A deletion may be part way.
  call('RENAME', EVENTS, OUTGOING)
  call('UNLINK', HEAD, IDS, CODES, PROMPT)
  call('ZREM', USERS, MARK)
  call('ZREM', IDLE, MARK)
  return outbox()
end

-- False if the user deleted the event. If they only merged it into another, its marks go, since it is back.
local function may_return(marks)
  for _, mark in ipairs(marks) do
    local value = call('HGET', TOMBSTONES, mark)
    if value and not value:match('^%d+ $') then
      return false
    end
  end
  call('HDEL', TOMBSTONES, unpack(marks))
  return true
end

-- The id to store the event under, or nil if the user has it already.
local function free_id(given, text, id, guests_salt)
  local place = call('HGET', IDS, id)
  if not place then
    return id
  end
  local own_given, own_text = parts(record_at(place))
  if own_text == text and (own_given == given or own_given == NO_TIME or given == NO_TIME) then
    return nil
  end
  id = id_mark(guests_salt, id)
  return call('HEXISTS', IDS, id) == 0 and id or nil
end

-- Adds an outbox's events, once. Returns how many were merged, duplicates and erased.
-- ARGV: mark, salt (empty for a load test), user id, the guest's salt, the merge's time, the time of the
-- guest's deletion; how many values name guests, and a mark and time for each; and records.
local function deliver()
  local salt, last_guest = ARGV[2], 7 + ARGV[7]
  local receipt = call('GET', RECEIPT)
  if receipt then
    call('SET', RECEIPT, receipt, 'KEEPTTL') -- For WAIT to look at.
    return receipt
  end
  local head = call('HMGET', HEAD, 'seq', 'digest', 'clock')
  local buried_seq, erased = tombstone()
  local first = tonumber(head[1]) or buried_seq
  local seq, digest, dropped, oldest = first, head[2] or '', 0, math.huge
  for n = last_guest + 1, #ARGV do
    local record = ARGV[n]
    local given, text, id = parts(record)
    local too_old = time_of(record:sub(15, 22)) <= tonumber(ARGV[6]) or (erased and time_of(record) <= erased)
    if too_old or (erased and not may_return(marks_of(salt, given, text, id))) then
      dropped = dropped + 1
    else
      id = free_id(given, text, id, ARGV[4])
      if id then
        seq = seq + 1
        local place = record:sub(1, 8) .. struct.pack('>I6', seq)
        call('ZADD', EVENTS, 0, place .. record:sub(15, 30) .. text .. '\255' .. id)
        call('HSET', IDS, id, place)
        digest = redis.sha1hex(digest .. place .. text):sub(1, 32)
        oldest = math.min(oldest, time_of(place))
      end
    end
  end
  if seq > first then
    local clock = whole(math.max(now(), tonumber(head[3]) or 0, tonumber(ARGV[5])))
    if not head[1] then
      call('HSET', HEAD, 'id', ARGV[3], 'floor', whole(first + 1))
    end
    call('HSET', HEAD, 'seq', whole(seq), 'digest', digest, 'clock', clock)
    call('ZADD', USERS, 'LT', whole(oldest), MARK)
    if salt == '' then
      call('ZADD', IDLE, clock, MARK)
    end
  end
  for n = 8, last_guest, 2 do
    if ARGV[n] ~= MARK and tonumber(ARGV[n + 1]) > (tonumber(call('HGET', GUESTS, ARGV[n])) or 0) then
      call('HSET', GUESTS, ARGV[n], ARGV[n + 1])
    end
  end
  receipt = table.concat({ seq - first, #ARGV - last_guest - (seq - first) - dropped, dropped }, ' ')
  call('SET', RECEIPT, receipt, 'EX', RECEIPT_SECONDS)
  return receipt
end

local function unlink_guests(first)
  for n = first, #ARGV, 2 do
    if call('HGET', GUESTS, ARGV[n]) == ARGV[n + 1] then
      call('HDEL', GUESTS, ARGV[n])
    end
  end
end

-- Empties an outbox that has been delivered. ARGV: mark, token; and each guest's mark and time.
local function release()
  if call('HGET', OUTBOX, 'token') == ARGV[2] then
    call('UNLINK', OUTBOX, OUTGOING)
    unlink_guests(3)
  end
end

-- For a guest whose account has been deleted. ARGV: mark, the merge's time.
local function bury()
  set_tombstone(0, tonumber(ARGV[2]))
end

-- ARGV: mark; and each guest's mark and time.
local function forget_guests()
  unlink_guests(2)
end
