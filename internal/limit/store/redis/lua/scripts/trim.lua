-- This script does the work of Store.Trim in Go. ARGV[1] names the function to run, and all of KEYS
-- have the same Cluster tag.

local call, unpackFields = redis.call, struct.unpack

-- Each rate algorithm whose counter is a field of a hash registers gauges[KIND], a function of
-- (value, period, now). It takes a stored value that has not expired, and returns an upper bound
-- on the amount in use. This script never runs a maker.
local makers, gauges = {}, {}

include 'kinds/*'

-- The function cut samples this many fields of a hash.
local CUT_SAMPLE <const> = 512
-- The function cut uses this as the usage of a counter that has expired, so that such counters go
-- first.
local EXPIRED <const> = -1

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
  for _, key in ipairs(KEYS) do
    reply[#reply + 1] = call('HLEN', key)
  end
  return reply
end

-- Samples a hash, and deletes the least used quarter of the sample, together with the counters that
-- tie with it. It leaves at least `keep` fields, and every counter with `spent` or more in use.
-- Returns the number of fields deleted, the size of the hash before that, how many of the deleted
-- counters had not expired, and the largest amount among those counters.
local function cut(key, keep, kind, period, spent, now)
  local gauge = gauges[kind] or error('unknown kind of counter: ' .. kind)
  local size = call('HLEN', key)
  local excess = size - keep
  if excess <= 0 then return {0, size, 0, 0} end
  if now == 0 then
    local time = call('TIME')
    now = time[1] * 1e6 + time[2]
  end
  local items = call('HRANDFIELD', key, CUT_SAMPLE, 'WITHVALUES')
  local sample = {}
  for i = 1, #items, 2 do
    -- Skip the housekeeping field, whose name is longer than any counter's.
    if #items[i] < #HOUSEKEEPING then
      local value, amount = items[i + 1], EXPIRED
      if unpackFields('<I7', value) > now then amount = gauge(value, period, now) end
      sample[#sample + 1] = {field = items[i], amount = amount}
    end
  end
  if #sample == 0 then return {0, size, 0, 0} end
  table.sort(sample, function(a, b) return a.amount < b.amount end)
  local most = math.min(sample[math.ceil(#sample / 4)].amount, spent - 1)
  local fields, live, largest = {}, 0, 0
  -- One counter always stays, so that the hash is never deleted.
  for i = 1, math.min(excess, #sample - 1) do
    local amount = sample[i].amount
    if amount > most then break end
    fields[i] = sample[i].field
    if amount >= 0 then
      live = live + 1
      largest = amount
    end
  end
  if #fields > 0 then call('HDEL', key, unpack(fields)) end
  return {#fields, size, live, largest}
end

-- Returns the number of keys on the server, the size of a sample of them, and then the sampled keys
-- that begin with `prefix`. The reply is empty unless the server has more than `fewest` keys.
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

-- Deletes the least used quarter of the given sliding logs, together with the logs that tie with
-- it. It deletes at most `most` logs, and none with `spent` or more in use. KEYS[1] is the hash of
-- a budget's records, and the logs follow. Each log's field in that hash follows the numbers in
-- ARGV. Returns the number of logs deleted, and the largest total among them.
local function drop(most, spent)
  local logs = {}
  for i = 2, #KEYS do
    local total = call('LINDEX', KEYS[i], 0)
    if total then
      logs[#logs + 1] = {key = KEYS[i], field = ARGV[i + 2], total = unpackFields(LOG_TOTAL, total)}
    end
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

local function number(i)
  return tonumber(ARGV[i])
end

local name = ARGV[1]
if name == 'survey' then return survey() end
if name == 'sample' then return sample(number(2), ARGV[3], number(4), ARGV[5]) end
if name == 'drop' then return drop(number(2), number(3)) end
if name == 'cut' then return cut(KEYS[1], number(2), number(3), number(4), number(5), number(6)) end
error('unknown function of the trim script: ' .. name)
