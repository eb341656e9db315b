-- This file decodes the counters that steps.lua works on, and encodes them again afterwards.

-- counters[n] is a decoded counter, and changed[n] says that it must be written back. homes[n] is
-- the number of its key, fields[n] its field, if any, and ruleOf[n] the rule by which it is read.
local counters, changed, homes, fields, ruleOf = {}, {}, {}, {}, {}

-- Decodes the counters that are in the set `wanted`, and opens those that are keys by themselves.
local function decodeCounters(wanted)
  local at, n = input[INPUT_FIRST_GROUP], 0
  for g = 1, groupCount do
    local size, rule = input[at], rules[input[at + GROUP_RULE]]
    at = at + GROUP_HEAD
    for i = 0, max(size, 1) - 1 do
      n = n + 1
      if wanted[n] then
        homes[n], fields[n], ruleOf[n] = g, size > 0 and input[at + i], rule
        counters[n] = size > 0 and rule.kind.decode(values[n], rule) or rule.kind.open(keys[g], rule)
      end
    end
    at = at + size
  end
end

-- Deletes counter n from Redis, and returns the unused counter that takes its place.
local function resetCounter(n)
  local key, rule = keys[homes[n]], ruleOf[n]
  if fields[n] then
    call('HDEL', key, fields[n])
    counters[n] = rule.kind.decode(false, rule)
    expiries[n] = false
  else
    call('UNLINK', key)
    counters[n] = rule.kind.open(key, rule)
  end
  counters[n].wasReset = true
  return counters[n]
end

-- Puts the changed counters that are fields of hashes into values and expiries, for write.lua.
local function encodeCounters()
  for n, isChanged in pairs(changed) do
    if isChanged and fields[n] then
      local value, expires = ruleOf[n].kind.encode(counters[n])
      if expires > 0 then values[n], expiries[n] = value, expires end
    end
  end
end
