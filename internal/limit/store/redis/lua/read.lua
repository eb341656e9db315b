-- This file reads the hashes of a batch, with one HMGET for each.
--
-- Each key has a group in the input: the number of its fields, the number of its rule, and then the
-- fields. A key that is one counter by itself, such as a sliding log, has no fields.
local GROUP_RULE <const> = 1
local GROUP_HEAD <const> = 2

-- stored[g] is what was read from the hash keys[g]: its housekeeping field, and then its group's
-- fields.
local STORED_HOUSEKEEPING <const> = 1

-- Counters are numbered from 1 through all groups. values[n] is a counter's value in its stored
-- form, or false if it has none. expiries[n] is the value's expiry if write.lua must store it, and
-- otherwise false.
local stored, values, expiries = {false}, {false}, {false}
local groupCount = 0
do
  -- A wide call (see primaries.go) is refused before any write if this server lacks one of its keys.
  local get = input[INPUT_KEYS] and redis.pcall or call
  local at, last, n = input[INPUT_FIRST_GROUP], #input, 0
  while at <= last do
    local size = input[at]
    groupCount = groupCount + 1
    at = at + GROUP_HEAD
    if size > 0 then
      local read = get('HMGET', keys[groupCount], HOUSEKEEPING, unpack(input, at, at + size - 1))
      if read.err then return redis.error_reply('NOTLOCAL ' .. read.err) end
      stored[groupCount] = read
      for i = 1, size do
        values[n + i], expiries[n + i] = read[STORED_HOUSEKEEPING + i], false
      end
      n = n + size
      at = at + size
    else
      n = n + 1
      stored[groupCount], values[n], expiries[n] = false, false, false
    end
  end
end
