-- The files of this folder are joined into scripts, as script.go says. The main one applies a
-- batch of steps. It is the twin of package algorithm, whose comments give the reasons.
-- Every number is a whole one below 2^53.

local call, pack, unpackFields = redis.call, struct.pack, struct.unpack
local min, max, format = math.min, math.max, string.format
local unpack = unpack

local NEVER = -1
local MAX_AMOUNT, MAX_USED, SATURATED = 1e15, 2e15, 2 ^ 52

-- See request.go for the layout.
local now, slack, rules, groups, steps, guard = cmsgpack.unpack(ARGV[1])
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1e6 + time[2]
end

-- Returns the quotient and remainder of (a × b + add) / by, exactly.
local function divide(a, b, add, by)
  local sum = a * b + add
  if sum < SATURATED then
    local remainder = sum % by
    return (sum - remainder) / by, remainder
  end
  if sum / by >= SATURATED then return SATURATED, 0 end
  -- Long multiplication, reduced at each bit of a.
  local remainder, bRemainder = add % by, b % by
  local quotient, bQuotient = (add - remainder) / by, (b - bRemainder) / by
  while a > 0 do
    local bit = a % 2
    if bit == 1 then
      quotient, remainder = quotient + bQuotient, remainder + bRemainder
      if remainder >= by then quotient, remainder = quotient + 1, remainder - by end
    end
    a, bQuotient, bRemainder = (a - bit) / 2, bQuotient * 2, bRemainder * 2
    if bRemainder >= by then bQuotient, bRemainder = bQuotient + 1, bRemainder - by end
  end
  return quotient, remainder
end

local function divideUp(a, b, add, by)
  local quotient, remainder = divide(a, b, add, by)
  return remainder > 0 and quotient + 1 or quotient
end

-- Lua's own conversion keeps only 14 digits.
local function digits(number)
  return format('%d', number)
end

local function expireAt(key, instant)
  call('PEXPIRE', key, digits((instant - now + slack) / 1000))
end

-- Each kind of counter, by algorithm.Kind, has:
--   wait(counter, rule, cost)             -> 0, a wait, or NEVER
--   take(counter, rule, cost, holder)     -> delay, a receipt's mark and refunded
--   refund(counter, rule, amount, holder, at, cost, mark, refunded)
--   report(counter, rule)                 -> remaining, reset
-- and either open(key, rule), if a counter is a Redis key, or, if it is a field
-- of a hash, decode(value, rule) and encode(counter) -> value, expiry.
-- A field's value starts with its expiry, in 7 bytes.
-- A script's functions are made anew in each call, so a kind is made only if a rule has it.
local kinds, makers = {}, {}
