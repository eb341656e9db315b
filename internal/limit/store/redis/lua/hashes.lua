-- Fields of a hash do not expire on every server that Weir supports, so each
-- hash has a housekeeping field: until when the key's TTL is good, when to
-- sweep next, and the sweep's cursor. No counter's field is as long as its name.
local HOUSEKEEPING = 'housekeeping:v1'
local SWEEP_PAUSE = 30e6

-- Deletes expired fields, looking at more of them than the batch could add.
local function sweep(key, cursor, written)
  local reply = call('HSCAN', key, cursor, 'COUNT', 32 + 2 * written)
  local items, expired, count = reply[2], {}, 0
  for i = 1, #items, 2 do
    if items[i] ~= HOUSEKEEPING and unpackFields('<I7', items[i + 1]) + slack <= now then
      count = count + 1
      expired[count] = items[i]
    end
  end
  -- A small hash comes back whole, and unpack has a limit.
  for first = 1, count, 1000 do
    call('HDEL', key, unpack(expired, first, min(first + 999, count)))
  end
  return reply[1]
end

-- latest is the last expiry among the fields just written.
local function keepHouse(key, housekeeping, latest, written)
  local goodUntil, sweepAt, cursor = 0, now + SWEEP_PAUSE, '0'
  if housekeeping then
    goodUntil, sweepAt = unpackFields('<I7I7', housekeeping)
    if latest <= goodUntil and now < sweepAt then return end
    cursor = string.sub(housekeeping, 15)
  end
  if latest > goodUntil then
    goodUntil = max(latest, now) + slack
    expireAt(key, goodUntil)
  end
  if now >= sweepAt then
    cursor = sweep(key, cursor, written)
    if cursor == '0' then sweepAt = now + SWEEP_PAUSE end
  end
  call('HSET', key, HOUSEKEEPING, pack('<I7I7', goodUntil, sweepAt) .. cursor)
end

-- A group is a key's rule and fields. Counters are numbered through all groups.
-- stored has, for each hash, the values of its housekeeping and of those fields.
local counters, changed, stored = {}, {}, {}

local function readCounters()
  local n = 0
  for g = 1, #groups do
    local group = groups[g]
    local rule = rules[group[1]]
    local decode = rule.kind.decode
    if decode then
      local values = call('HMGET', KEYS[g], HOUSEKEEPING, unpack(group, 2))
      stored[g] = values
      for i = 2, #group do
        n = n + 1
        counters[n], changed[n] = decode(values[i], rule), false
      end
    else
      n = n + 1
      counters[n], changed[n] = rule.kind.open(KEYS[g], rule), false
    end
  end
end

-- Deletes a counter, and returns the unused one that takes its place.
local function forget(n)
  local g, position = 1, n
  while position >= #groups[g] do g, position = g + 1, position - #groups[g] + 1 end
  local rule = rules[groups[g][1]]
  if rule.kind.decode then
    call('HDEL', KEYS[g], groups[g][position + 1])
    counters[n] = rule.kind.decode(false, rule)
  else
    call('UNLINK', KEYS[g])
    counters[n] = rule.kind.open(KEYS[g], rule)
  end
  counters[n].wasReset = true
  return counters[n]
end

-- written, if it is given, has by their numbers the values of the counters that are budgets.
local function writeCounters(written)
  local n, arguments = 0, {}
  for g = 1, #groups do
    local group = groups[g]
    local encode = rules[group[1]].kind.encode
    if encode then
      local count, latest = 0, 0
      for i = 2, #group do
        n = n + 1
        if changed[n] then
          local value, expires = written and written[n], counters[n][1]
          if not value then value, expires = encode(counters[n]) end
          if expires > 0 then
            arguments[count + 1], arguments[count + 2], count = group[i], value, count + 2
            if expires > latest then latest = expires end
          end
        end
      end
      if count > 0 then
        call('HSET', KEYS[g], unpack(arguments, 1, count))
        keepHouse(KEYS[g], stored[g][1], latest, count / 2)
      end
    else
      n = n + 1
    end
  end
end
