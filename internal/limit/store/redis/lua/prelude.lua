-- script.go joins the files of this folder into scripts, and this file begins all of them but the
-- trim script. The main script applies a batch of steps. It repeats the arithmetic of the Go
-- package algorithm, whose comments give the reasons. Every number is an integer below 2^53, and
-- times are in microseconds.
--
-- A name in capitals, but for KEYS and ARGV, is a constant that script.go replaces by its value,
-- so a constant costs nothing at run time. It comes from goConstants in script.go, or from a line
-- of the form `local NAME <const> = VALUE` in any of these files.
--
-- In the formats of struct.pack, each I7 is a little-endian number of NUMBER_SIZE bytes.

local call, pack, unpackFields = redis.call, struct.pack, struct.unpack
local min, max, format = math.min, math.max, string.format
local unpack = unpack

-- request.go describes the argument. extra is the guard in the main script, and a table of named
-- arguments in the other scripts.
local now, slack, rules, groups, steps, extra = cmsgpack.unpack(ARGV[1])
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1e6 + time[2]
end

-- Returns the exact quotient and remainder of (a × b + add) / by.
local function divide(a, b, add, by)
  local sum = a * b + add
  if sum < SATURATED then
    local remainder = sum % by
    return (sum - remainder) / by, remainder
  end
  if sum / by >= SATURATED then return SATURATED, 0 end
  -- The product is too large for a double, so use long multiplication, reduced at each bit of a.
  local remainder, bRemainder = add % by, b % by
  local quotient, bQuotient = (add - remainder) / by, (b - bRemainder) / by
  while a > 0 do
    local bit = a % 2
    if bit == 1 then
      quotient, remainder = quotient + bQuotient, remainder + bRemainder
      if remainder >= by then quotient, remainder = quotient + 1, remainder - by end
    end
    a = (a - bit) / 2
    bQuotient, bRemainder = bQuotient * 2, bRemainder * 2
    if bRemainder >= by then bQuotient, bRemainder = bQuotient + 1, bRemainder - by end
  end
  return quotient, remainder
end

-- Returns (a × b + add) / by, rounded up.
local function divideUp(a, b, add, by)
  local quotient, remainder = divide(a, b, add, by)
  return remainder > 0 and quotient + 1 or quotient
end

-- Formats an integer in full. Lua's own conversion to a string keeps only 14 digits.
local function digits(number)
  return format('%d', number)
end

-- Sets a key's TTL so that the key lasts until `slack` after the instant.
local function expireAt(key, instant)
  call('PEXPIRE', key, digits((instant - now + slack) / 1000))
end

-- The files in kinds/ define the kinds of counter. Redis creates a script's functions anew in each
-- call, so a file only registers makers[KIND], which runs if a rule of the batch has that kind.
-- The maker sets kinds[KIND] to a table of these operations:
--
--   wait(counter, rule, cost)          returns 0 if the cost fits, or else a wait or NEVER
--   take(counter, rule, cost, holder)  charges, and returns the delay and the receipt's mark and
--                                      refunded
--   refund(counter, rule, amount, holder, at, cost, mark, refunded)
--                                      the last four are the receipt; an `at` of 0 means none
--   report(counter, rule, verdict)     returns what remains, and the time until the reset
--   renew(counter, rule, holder)       optional; returns a false value if the holder has lapsed
--
-- A kind whose counter is a Redis key of its own also has:
--
--   open(key, rule)                    returns the counter; the operations then write to the key
--
-- A kind whose counter is a field of a hash has instead:
--
--   decode(value, rule)                returns the counter; value is false for a missing field
--   encode(counter)                    returns the value and its expiry
--
-- A field's value must start with its expiry, for the sweep in hashes.lua.
local kinds, makers = {}, {}

-- Only the trim script collects gauges; see trim_prelude.lua.
local gauges = nil

-- Runs a kind's maker and returns its operations. It fails the script for an unknown kind.
local function makeKind(number)
  local make = makers[number] or error('unknown kind of counter: ' .. number)
  make()
  return kinds[number]
end
