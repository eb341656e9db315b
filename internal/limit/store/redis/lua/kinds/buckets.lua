-- The token bucket and the leaky bucket.
--
-- A decoded bucket is an array with these slots, since an array costs half of what named fields
-- do. The bucket's level now is WHOLE + PART/DEN. The other slots are those of algorithm.State.
local WHOLE <const> = 1
local PART <const> = 2
local NUM <const> = 3
local DEN <const> = 4
local EMPTY_AT <const> = 5
local EARLY <const> = 6
local BUCKET_EXPIRES <const> = 7
local REFUNDED <const> = 8

-- The short stored form is expires, early, num and den. It fits a 32-byte allocation, and serves
-- while refunded is 0, since emptyAt then equals expires. The long form adds emptyAt and refunded.
local SHORT_BUCKET <const> = '<I7I7I7I7'
local SHORT_BUCKET_SIZE <const> = 4 * NUMBER_SIZE
local LONG_BUCKET <const> = '<I7I7I7I7I7I7'

makers[KIND_TOKEN_BUCKET] = function()
  local function decode(value)
    if value then
      local expires, early, num, den = unpackFields(SHORT_BUCKET, value)
      if expires > now then
        local emptyAt, refunded, whole, part = expires, 0, 0, 0
        if #value > SHORT_BUCKET_SIZE then
          emptyAt, refunded = unpackFields('<I7I7', value, SHORT_BUCKET_SIZE + 1)
        end
        if emptyAt > now then whole, part = divide(emptyAt - now - 1, num, num - early, den) end
        return {whole, part, num, den, emptyAt, early, expires, refunded}
      end
    end
    -- An unused bucket has a rate of 1/1, so that nothing divides by zero.
    return {0, 0, 1, 1, 0, 0, 0, 0}
  end

  local function encode(bucket)
    local expires = bucket[BUCKET_EXPIRES]
    if bucket[REFUNDED] == 0 then
      return pack(SHORT_BUCKET, expires, bucket[EARLY], bucket[NUM], bucket[DEN]), expires
    end
    local emptyAt, refunded = bucket[EMPTY_AT], bucket[REFUNDED]
    local num, den = bucket[NUM], bucket[DEN]
    return pack(LONG_BUCKET, expires, bucket[EARLY], num, den, emptyAt, refunded), expires
  end

  -- Subtracts one level from another, and returns zero if the second is larger.
  local function minus(whole, part, otherWhole, otherPart, den)
    whole, part = whole - otherWhole, part - otherPart
    if part < 0 then whole, part = whole - 1, part + den end
    if whole < 0 then return 0, 0 end
    return whole, part
  end

  -- Sets the bucket's level and rate, and works out when it will be empty.
  local function setLevel(bucket, whole, part, num, den)
    local span, rest = divide(whole, den, part, num)
    if rest > 0 then span, rest = span + 1, num - rest end
    bucket[WHOLE], bucket[PART] = whole, part
    bucket[NUM], bucket[DEN] = num, den
    bucket[EMPTY_AT], bucket[EARLY] = now + span, rest
  end

  -- Runs before a charge. If the rate has fallen, it marks the bucket so that earlier charges can
  -- no longer be refunded. Rule.noteRate in Go gives the reason.
  local function noteRate(bucket, rule)
    if bucket[REFUNDED] >= REFUND_WRAP and bucket[REFUNDED] - REFUND_WRAP <= now then
      bucket[REFUNDED] = 1
    end
    if bucket[BUCKET_EXPIRES] == 0 or bucket[NUM] == rule.num and bucket[DEN] == rule.den then
      return
    end
    if rule.num / rule.den < bucket[NUM] / bucket[DEN] then
      bucket[REFUNDED] = max(bucket[REFUNDED], REFUND_WRAP + bucket[BUCKET_EXPIRES]) + 1
    else
      bucket[REFUNDED] = max(bucket[REFUNDED], 1)
    end
  end

  -- Adds the cost at the rule's rate. Returns a delay of 0, and then the Mark and Refunded of the
  -- charge's algorithm.Receipt.
  local function fill(bucket, rule, cost)
    local whole, part, den = bucket[WHOLE] + cost, bucket[PART], rule.den
    if part > 0 and bucket[DEN] ~= den then
      part = divideUp(part, den, 0, bucket[DEN])
      if part == den then whole, part = whole + 1, 0 end
    end
    if whole >= rule.ceiling then whole, part = rule.ceiling, 0 end
    setLevel(bucket, whole, part, rule.num, den)
    local refunded = bucket[REFUNDED]
    if refunded == 0 or bucket[BUCKET_EXPIRES] < bucket[EMPTY_AT] then
      bucket[BUCKET_EXPIRES] = bucket[EMPTY_AT]
    end
    return 0, whole, refunded
  end

  -- Gives back the part of a charge that has not drained yet, as Rule.bucketRefund does in Go.
  local function refund(bucket, rule, amount, _, at, cost, mark, refundedThen)
    if bucket[BUCKET_EXPIRES] == 0 then return end
    local refunded = bucket[REFUNDED]
    if at == 0 then at, cost, mark, refundedThen = now, amount, 0, refunded end
    local fenced = refunded >= REFUND_WRAP
    if fenced and refundedThen ~= refunded then return end
    local num, den = bucket[NUM], bucket[DEN]
    local elapsed = max(now - at, 0)
    local whole, part = divide(elapsed, num, 0, den)
    if not rule.closed and (num ~= rule.num or den ~= rule.den) then
      local drainedThen = divideUp(elapsed, rule.num, 0, rule.den)
      if whole < drainedThen then whole, part = drainedThen, 0 end
    end
    local since = refundedThen >= REFUND_WRAP and mark or (refunded - refundedThen) % REFUND_WRAP
    whole, part = minus(max(cost, mark - since), 0, whole, part, den)
    if whole >= amount then whole, part = amount, 0 end
    if whole == 0 and part == 0 then return end
    if not fenced then bucket[REFUNDED] = (refunded + whole + min(part, 1)) % REFUND_WRAP end
    whole, part = minus(bucket[WHOLE], bucket[PART], whole, part, den)
    setLevel(bucket, whole, part, num, den)
  end

  -- Returns the fractional part of the rule's burst, over the bucket's own denominator.
  local function spare(bucket, rule)
    return (divide(rule.spare, bucket[DEN], 0, rule.den))
  end

  kinds[KIND_TOKEN_BUCKET] = {
    decode = decode, encode = encode, refund = refund,

    take = function(bucket, rule, cost)
      noteRate(bucket, rule)
      return fill(bucket, rule, cost)
    end,

    wait = function(bucket, rule, cost)
      local room = rule.limit - cost
      if bucket[WHOLE] < room then return 0 end
      if room < 0 then return NEVER end
      local whole, part = minus(bucket[WHOLE], bucket[PART], room, spare(bucket, rule), bucket[DEN])
      return divideUp(whole, bucket[DEN], part, bucket[NUM])
    end,

    report = function(bucket, rule)
      local remaining = rule.limit - bucket[WHOLE]
      if bucket[PART] > 0 and (rule.spare == 0 or bucket[PART] > spare(bucket, rule)) then
        remaining = remaining - 1
      end
      return remaining, bucket[EMPTY_AT] - now
    end,
  }

  kinds[KIND_LEAKY_BUCKET] = {
    decode = decode, encode = encode, refund = refund,

    wait = function(bucket, rule, cost)
      if cost > rule.ceiling or cost > rule.limit and rule.limit > 0 then return NEVER end
      return max(bucket[EMPTY_AT] - now - rule.period, 0)
    end,

    take = function(bucket, rule, cost)
      noteRate(bucket, rule)
      local delay = max(bucket[EMPTY_AT] - now, 0)
      -- A new rate applies from the next free turn on, so the level must drain in the same time.
      if bucket[NUM] ~= rule.num or bucket[DEN] ~= rule.den then
        bucket[DEN] = rule.den
        bucket[WHOLE], bucket[PART] = divide(delay, rule.num, 0, rule.den)
      end
      local _, mark, refunded = fill(bucket, rule, cost)
      return delay, mark, refunded
    end,

    report = function(bucket, rule)
      local queued = max(bucket[EMPTY_AT] - now, 0)
      if queued > rule.period then return 0, queued end
      local head = 0
      if queued > 0 and bucket[NUM] == rule.num and bucket[DEN] == rule.den then
        head = bucket[EARLY]
      end
      return min(divide(rule.period - queued, rule.num, head, rule.den) + 1, MAX_AMOUNT), queued
    end,
  }
end
makers[KIND_LEAKY_BUCKET] = makers[KIND_TOKEN_BUCKET]

if gauges then
  gauges[KIND_TOKEN_BUCKET] = function(value, _, now)
    local expires, _, num, den = unpackFields(SHORT_BUCKET, value)
    return math.ceil((expires - now) * num / den)
  end
  gauges[KIND_LEAKY_BUCKET] = gauges[KIND_TOKEN_BUCKET]
end
