-- Trim's calls. ARGV[1] says which, and all of KEYS have one tag.
local call = redis.call

-- Returns the server's used memory, its maxmemory and the machine's memory, and then the size
-- of each hash. The first three are 0 if the account may not run INFO.
local function survey()
  local reply = {0, 0, 0}
  local info = redis.pcall('INFO', 'memory')
  if type(info) == 'string' then
    for i, name in ipairs({'used_memory', 'maxmemory', 'total_system_memory'}) do
      reply[i] = tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0
    end
  end
  for i, key in ipairs(KEYS) do
    reply[3 + i] = call('HLEN', key)
  end
  return reply
end

-- These are as in lua/hashes.lua and algorithm.Kind.
local HOUSEKEEPING = 'housekeeping:v1'
local FIXED_WINDOW, SLIDING_WINDOW = 3, 4
local SAMPLE = 512

-- Returns at least what a counter has in use, or -1 if it has expired. It reads only the
-- leading fields of the formats in lua/windows.lua and lua/buckets.lua.
local function amountOf(value, kind, period, now)
  local expires, used = struct.unpack('<I7I7', value)
  if expires <= now then return -1 end
  if kind == FIXED_WINDOW then return used end
  if kind == SLIDING_WINDOW then
    if expires - period <= now then return used end
    return used + struct.unpack('<I7', value, 15)
  end
  local num, den = struct.unpack('<I7I7', value, 15)
  return math.ceil((expires - now) * num / den)
end

-- Deletes the least used quarter of a sample, and its equals, but leaves `keep` fields and every
-- counter that has `spent` in use. Returns how many fields went, how many there were, how many
-- of the first had not expired, and the largest amount among those.
local function cut(key, keep, kind, period, spent, now)
  local size = call('HLEN', key)
  local excess = size - keep
  if excess <= 0 then return {0, size, 0, 0} end
  if now == 0 then
    local time = call('TIME')
    now = time[1] * 1e6 + time[2]
  end
  local items, sample = call('HRANDFIELD', key, SAMPLE, 'WITHVALUES'), {}
  for i = 1, #items, 2 do
    -- No counter's field is as long as a housekeeping one.
    if #items[i] < #HOUSEKEEPING then
      sample[#sample + 1] = {items[i], amountOf(items[i + 1], kind, period, now)}
    end
  end
  if #sample == 0 then return {0, size, 0, 0} end
  table.sort(sample, function(a, b) return a[2] < b[2] end)
  local most = math.min(sample[math.ceil(#sample / 4)][2], spent - 1)
  local fields, live, largest = {}, 0, 0
  -- One counter always stays, so that the hash does.
  for i = 1, math.min(excess, #sample - 1) do
    local amount = sample[i][2]
    if amount > most then break end
    fields[i] = sample[i][1]
    if amount >= 0 then live, largest = live + 1, amount end
  end
  if #fields > 0 then call('HDEL', key, unpack(fields)) end
  return {#fields, size, live, largest}
end

-- Returns the number of keys on the server, the size of a sample of them, and those of the
-- sample that begin with `prefix`. It returns nothing unless there are more than `fewest` keys.
local function sample(fewest, cursor, count, prefix)
  local size = redis.pcall('DBSIZE')
  if type(size) ~= 'number' or size <= fewest then return {} end
  local names = redis.pcall('SCAN', cursor, 'COUNT', count)[2]
  if not names then return {} end
  -- A scan that began near the end is too short to tell which logs are little used.
  if #names < count / 2 then names = call('SCAN', 0, 'COUNT', count)[2] end
  local reply = {tostring(size), tostring(#names)}
  for _, name in ipairs(names) do
    if string.sub(name, 1, #prefix) == prefix then reply[#reply + 1] = name end
  end
  return reply
end

-- Deletes the least used quarter of some sliding logs, and its equals, but at most `most` and none
-- that has `spent` in use. KEYS[1] is the hash of a budget's records, the logs follow, and each
-- has its field there in ARGV. Returns how many went, and the largest total among them.
local function drop(most, spent)
  local logs = {}
  for i = 2, #KEYS do
    local total = call('LINDEX', KEYS[i], 0)
    if total then logs[#logs + 1] = {key = KEYS[i], field = ARGV[i + 2], total = struct.unpack('<I7', total)} end
  end
  if #logs == 0 then return {0, 0} end
  table.sort(logs, function(a, b) return a.total < b.total end)
  local highest = math.min(logs[math.ceil(#logs / 4)].total, spent - 1)
  local dropped, largest = 0, 0
  for i = 1, math.min(most, #logs) do
    local log = logs[i]
    if log.total > highest then break end
    call('UNLINK', log.key)
    call('HDEL', KEYS[1], log.field)
    dropped, largest = i, log.total
  end
  return {dropped, largest}
end

if ARGV[1] == 'survey' then return survey() end
if ARGV[1] == 'sample' then return sample(tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4]), ARGV[5]) end
if ARGV[1] == 'drop' then return drop(tonumber(ARGV[2]), tonumber(ARGV[3])) end
return cut(KEYS[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6]))
