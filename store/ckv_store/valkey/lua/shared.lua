-- What belongs to no user.

-- KEYS: header. ARGV: the version, key and state to write if there is none. Returns those that hold.
local function claim()
  if call('EXISTS', KEYS[1]) == 0 then
    call('HSET', KEYS[1], 'version', ARGV[1], 'key', ARGV[2], 'state', ARGV[3])
  end
  return call('HMGET', KEYS[1], 'version', 'key', 'state')
end

-- KEYS: notes. ARGV: name, old value, new value.
local function replace_note()
  local value = call('HGET', KEYS[1], ARGV[1]) or ''
  if value ~= ARGV[2] and value ~= ARGV[3] then
    return 0
  end
  call('HSET', KEYS[1], ARGV[1], ARGV[3])
  return 1
end

-- KEYS: the count of deletions, and the latest ones' marks. ARGV: mark, how many to keep.
local function announce()
  call('INCR', KEYS[1])
  call('RPUSH', KEYS[2], ARGV[1])
  call('LTRIM', KEYS[2], -ARGV[2], -1)
end

-- KEYS: likewise. ARGV: the count that the caller has seen.
local function deletions()
  local count = tonumber(call('GET', KEYS[1])) or 0
  local unseen = count - (tonumber(ARGV[1]) or count)
  return { count, unseen > 0 and call('LRANGE', KEYS[2], -unseen, -1) or {} }
end

-- KEYS: merges under way, header. ARGV: the entry.
local function list_merge()
  call('SADD', KEYS[1], ARGV[1])
  if call('HGET', KEYS[2], 'version') == '1' then
    call('HSET', KEYS[2], 'version', 2)
  end
  return 1
end

-- KEYS: versions, tags, hidden, titles, vectors, header. ARGV: each item's id and those four fields, of which
-- an empty one keeps its value. So a title or a vector follows a '=', which alone removes it.
-- Versions follow the clock, so that one which a failover has lost is not given again.
local function update_items()
  local version = math.max(now(), tonumber(call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2]) or 0)
  local described = false
  for n = 1, #ARGV, 5 do
    version = version + 1
    call('ZADD', KEYS[1], whole(version), ARGV[n])
    for field = 1, 4 do
      local value = ARGV[n + field]
      if value == '=' then
        call('HDEL', KEYS[1 + field], ARGV[n])
      elseif value ~= '' then
        call('HSET', KEYS[1 + field], ARGV[n], field > 2 and value:sub(2) or value)
        described = described or field > 2
      end
    end
  end
  if described and call('HGET', KEYS[6], 'version') == '1' then
    call('HSET', KEYS[6], 'version', 2)
  end
end

-- KEYS: likewise. ARGV: the version that the caller has, the most items to return, and about the most bytes.
local function item_changes()
  local found = call('ZRANGE', KEYS[1], '(' .. ARGV[1], '+inf', 'BYSCORE', 'LIMIT', 0, ARGV[2], 'WITHSCORES')
  local rows, room = {}, tonumber(ARGV[3])
  for n = 1, #found, 2 do
    local row = { tonumber(found[n + 1]), found[n] }
    for field, unset in ipairs({ '[]', '0', '', '' }) do
      row[2 + field] = call('HGET', KEYS[1 + field], found[n]) or unset
      room = room - #row[2 + field]
    end
    rows[#rows + 1] = row
    if room <= 0 then
      break
    end
  end
  return rows
end

-- KEYS: bundles, one bundle's chunks. ARGV: version, number of chunks, this one's number, its bytes.
-- Returns whether the bundle is whole. One that never becomes so expires.
local function put_chunk()
  call('HSET', KEYS[2], ARGV[3], ARGV[4])
  if call('HLEN', KEYS[2]) < tonumber(ARGV[2]) then
    call('EXPIRE', KEYS[2], 3600)
    return 0
  end
  call('PERSIST', KEYS[2])
  call('HSET', KEYS[1], ARGV[1], ARGV[2])
  return 1
end

-- KEYS: likewise. ARGV: version.
local function drop_bundle()
  call('HDEL', KEYS[1], ARGV[1])
  call('UNLINK', KEYS[2])
end
