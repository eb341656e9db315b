-- This file reads and writes the counters of a batch.
--
-- Not every server that Weir supports can expire the fields of a hash, so each hash has a
-- housekeeping field. It holds the time until which the key's TTL is good, the time of the next
-- sweep, and the sweep's cursor. Its name is longer than that of any counter's field.
local HOUSEKEEPING <const> = 'housekeeping:v1'
local SWEEP_PAUSE <const> = 30e6

-- A small hash comes back whole from HSCAN, and unpack takes only so many values.
local MAX_DELETED_AT_ONCE <const> = 1000

-- Deletes the expired fields of one page of a hash, and returns the next cursor. The page is
-- larger than the number of fields that the batch has written, so sweeping keeps up with writing.
local function sweep(key, cursor, written)
  local reply = call('HSCAN', key, cursor, 'COUNT', 32 + 2 * written)
  local items, expired, count = reply[2], {}, 0
  for i = 1, #items, 2 do
    if items[i] ~= HOUSEKEEPING and unpackFields('<I7', items[i + 1]) + slack <= now then
      count = count + 1
      expired[count] = items[i]
    end
  end
  for first = 1, count, MAX_DELETED_AT_ONCE do
    call('HDEL', key, unpack(expired, first, min(first + MAX_DELETED_AT_ONCE - 1, count)))
  end
  return reply[1]
end

-- Extends the hash's TTL and sweeps it, if either is due. latest is the latest expiry among the
-- fields just written, and written is their number.
local function maintainHash(key, housekeeping, latest, written)
  local goodUntil, sweepAt, cursor = 0, now + SWEEP_PAUSE, '0'
  if housekeeping then
    goodUntil, sweepAt = unpackFields('<I7I7', housekeeping)
    if latest <= goodUntil and now < sweepAt then return end
    cursor = string.sub(housekeeping, 2 * NUMBER_SIZE + 1)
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

-- groups[g] belongs to KEYS[g]. It is an array: the number of the key's rule, and then the names
-- of the fields that the batch uses.
local GROUP_RULE <const> = 1
local FIRST_FIELD <const> = 2

-- stored[g] has the values that were read from the hash KEYS[g]. They line up with groups[g], and
-- the housekeeping field takes the place of the rule.
local STORED_HOUSEKEEPING <const> = 1

-- Counters are numbered from 1 through all groups. counters[n] is a decoded counter, and
-- changed[n] says that it must be written back.
local counters, changed, stored = {}, {}, {}

-- Fills counters, changed and stored, with one HMGET for each hash.
local function readCounters()
  local n = 0
  for g = 1, #groups do
    local group = groups[g]
    local rule = rules[group[GROUP_RULE]]
    local decode = rule.kind.decode
    if decode then
      local values = call('HMGET', KEYS[g], HOUSEKEEPING, unpack(group, FIRST_FIELD))
      stored[g] = values
      for i = FIRST_FIELD, #group do
        n = n + 1
        counters[n] = decode(values[i], rule)
        changed[n] = false
      end
    else
      n = n + 1
      counters[n] = rule.kind.open(KEYS[g], rule)
      changed[n] = false
    end
  end
end

-- Deletes counter n from Redis, and returns the unused counter that takes its place.
local function resetCounter(n)
  local g, position = 1, n
  while position >= #groups[g] do
    position = position - #groups[g] + 1
    g = g + 1
  end
  local rule = rules[groups[g][GROUP_RULE]]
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

-- Writes the changed counters that are fields of hashes. `written` is optional. It holds the
-- ready-made values of budgets' counters, by counter number, which are stored in place of the plain
-- encoding.
local function writeCounters(written)
  local n, arguments = 0, {}
  for g = 1, #groups do
    local group = groups[g]
    local encode = rules[group[GROUP_RULE]].kind.encode
    if encode then
      local count, latest = 0, 0
      for i = FIRST_FIELD, #group do
        n = n + 1
        if changed[n] then
          local value, expires = written and written[n], counters[n][WINDOW_EXPIRES]
          if not value then value, expires = encode(counters[n]) end
          if expires > 0 then
            arguments[count + 1], arguments[count + 2] = group[i], value
            count = count + 2
            if expires > latest then latest = expires end
          end
        end
      end
      if count > 0 then
        call('HSET', KEYS[g], unpack(arguments, 1, count))
        maintainHash(KEYS[g], stored[g][STORED_HOUSEKEEPING], latest, count / 2)
      end
    else
      n = n + 1
    end
  end
end
