-- The ledger is one hash, which lists the caches' keys in the order in which they were stored:
--
--   head, tail    the number of the first record, and of the next one
--   bytes         what all the records and their keys take
--   NUMBER        a record, which is the name of a key
--   NAME          the key's latest record: its number, the key's size, and when it was made
--
-- It uses only the commands of hashes, so that a cache's account needs no others.
--
-- A call first forgets the records before `evicted`, whose keys the caller has deleted. It then
-- records the keys that follow in ARGV, each with its size, if they fit in `room`, and answers
-- {'fits'}. Otherwise it answers {'evict', NUMBER, NAME...} with the oldest keys, or {'full'}.
-- A key stays in the ledger until it is gone, so a caller that dies leaves nothing uncounted.
local call, ledger = redis.call, KEYS[1]
local room, evicted, now, life = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local FIRST_KEY = 5
-- A key this new, in milliseconds, may still be on its way to Redis, so deleting it could miss it.
local SETTLING = 1000
local MOST_EVICTED = 256

local state = call('HMGET', ledger, 'head', 'tail', 'bytes')
local head, tail, bytes = tonumber(state[1]) or 0, tonumber(state[2]) or 0, tonumber(state[3]) or 0

local function whole(n) return string.format('%.0f', n) end

local function recordSize(name) return 96 + #name end

local function latest(name)
  local number, size, made = string.match(call('HGET', ledger, name) or '', '(%d+) (%d+) (%d+)')
  return tonumber(number), tonumber(size) or 0, tonumber(made)
end

local function save() call('HSET', ledger, 'head', whole(head), 'tail', whole(tail), 'bytes', whole(bytes)) end

-- The deletes come first, since a script that has written may go on although Redis is full.
evicted = math.min(evicted, tail, head + MOST_EVICTED)
if head < evicted then
  for n = head, evicted - 1 do
    local name = call('HGET', ledger, whole(n))
    local number, size = latest(name)
    call('HDEL', ledger, whole(n))
    bytes = bytes - recordSize(name)
    if number == n then
      call('HDEL', ledger, name)
      bytes = bytes - size
    end
  end
  head = evicted
  save()
end

local growth, sizes = 0, {}
for i = FIRST_KEY, #ARGV, 2 do
  local _, size = latest(ARGV[i])
  -- A larger value stays if the store of the smaller one then fails.
  sizes[i] = math.max(size, tonumber(ARGV[i + 1]))
  growth = growth + recordSize(ARGV[i]) + sizes[i] - size
end

if bytes + growth <= room then
  if #ARGV >= FIRST_KEY then
    for i = FIRST_KEY, #ARGV, 2 do
      call('HSET', ledger, whole(tail), ARGV[i], ARGV[i], whole(tail) .. ' ' .. whole(sizes[i]) .. ' ' .. whole(now))
      tail = tail + 1
    end
    bytes = bytes + growth
    save()
    if call('PTTL', ledger) < life then call('PEXPIRE', ledger, whole(life)) end
  end
  return {'fits'}
end

-- A little more goes than must, so that the next stores need no eviction.
local excess = bytes + growth - room + room / 32
local answer, n = {'evict', ''}, head
while excess > 0 and n < math.min(tail, head + MOST_EVICTED) do
  local name = call('HGET', ledger, whole(n))
  local number, size, made = latest(name)
  if number == n then
    -- The times are the nodes', and one whose clock is ahead must not hold the others up.
    if math.abs(now - made) < SETTLING then break end
    answer[#answer + 1] = name
    excess = excess - size
  end
  excess = excess - recordSize(name)
  n = n + 1
end
if n == head then return {'full'} end
answer[2] = whole(n)
return answer
