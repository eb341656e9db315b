-- This file defines the operations on every kind of counter.

local min, max = math.min, math.max

include 'expiry'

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

-- The files in kinds/ define the kinds of counter. Each registers makers[KIND], which runs only if a
-- rule of the batch has that kind. The maker sets kinds[KIND] to a table of these operations:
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
-- A field's value must start with its expiry, for the sweep in housekeeping.lua.
local kinds, makers = {}, {}

-- Only the trim script collects gauges; see scripts/trim.lua.
local gauges = nil

include 'kinds/*'

-- Runs a kind's maker and returns its operations. It fails the script for an unknown kind.
local function makeKind(number)
  local make = makers[number] or error('unknown kind of counter: ' .. number)
  make()
  return kinds[number]
end
