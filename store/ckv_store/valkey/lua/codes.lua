-- Saved codes, and the ledger that keeps them within their capacity.
local MOST_DROPPED = 2000

-- Books room, and returns the marks whose codes must go, or must not be written.
-- KEYS: ages, sizes. ARGV: capacity, headroom (or empty), seconds to live; and a mark and size for each.
local function reserve()
  local AGES, SIZES = KEYS[1], KEYS[2]
  local total, time, dropped = tonumber(call('HGET', SIZES, '')) or 0, now(), {}
  local limit = math.min(tonumber(ARGV[1]), total + (tonumber(ARGV[2]) or math.huge))

  local function drop(mark)
    total = total - (tonumber(call('HGET', SIZES, mark)) or 0)
    call('HDEL', SIZES, mark)
    call('ZREM', AGES, mark)
    dropped[#dropped + 1] = mark
  end

  local age = math.max(time, tonumber(call('ZRANGE', AGES, -1, -1, 'WITHSCORES')[2]) or 0)
  for n = 4, #ARGV, 2 do
    total = total - (tonumber(call('HGET', SIZES, ARGV[n])) or 0) + ARGV[n + 1]
    call('HSET', SIZES, ARGV[n], ARGV[n + 1])
    call('ZADD', AGES, whole(age + n), ARGV[n])
  end
  while #dropped < MOST_DROPPED do
    local oldest = call('ZRANGE', AGES, 0, 0, 'WITHSCORES')
    if not oldest[1] or (total <= limit and tonumber(oldest[2]) > time - ARGV[3] * 1e6) then
      break
    end
    drop(oldest[1])
  end
  if total > limit then
    for n = 4, #ARGV, 2 do
      drop(ARGV[n])
    end
  end
  call('HSET', SIZES, '', whole(total))
  return dropped
end

-- ARGV: mark, the seq that they encode, the value, seconds to live.
local function save_codes()
  local head, seq = call('HMGET', HEAD, 'floor', 'seq'), tonumber(ARGV[2])
  if head[1] and tonumber(head[1]) <= seq and seq <= tonumber(head[2]) then
    call('SET', CODES, ARGV[3], 'EX', ARGV[4])
  end
end

-- ARGV: mark, the time of their oldest event (or empty), the value, seconds to live.
local function save_prompt_codes()
  local _, erased = tombstone()
  if not erased or (tonumber(ARGV[2]) or SOME_EVENTS) > erased or erased == SOME_EVENTS then
    call('SET', PROMPT, ARGV[3], 'EX', ARGV[4])
  end
end
