-- This file has what a script needs to write a number or a TTL.

-- Formats an integer in full. Lua's own conversion to a string keeps only 14 digits.
local function digits(number)
  return string.format('%d', number)
end

-- Sets a key's TTL so that the key lasts until `slack` after the instant.
local function expireAt(key, instant)
  call('PEXPIRE', key, digits((instant - now + slack) / 1000))
end
