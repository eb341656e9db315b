-- This file stores the values that have changed since read.lua, with one HSET for each hash.
do
  local at, n, arguments = input[INPUT_FIRST_GROUP], 0, {false, false}
  for g = 1, groupCount do
    local size, count, latest = input[at], 0, 0
    at = at + GROUP_HEAD
    for i = 1, size do
      local expires = expiries[n + i]
      if expires then
        count = count + 2
        arguments[count - 1], arguments[count] = input[at + i - 1], values[n + i]
        if expires > latest then latest = expires end
      end
    end
    if count > 0 then
      local key = keys[g]
      call('HSET', key, unpack(arguments, 1, count))
      include 'housekeeping'
    end
    n = n + (size > 0 and size or 1)
    at = at + size
  end
end
