-- A bucket is {whole, part, num, den, emptyAt, early, expires, refunded}, where
-- whole + part/den is its level now. Arrays cost half of what named fields do.
makers[1] = function()
  local REFUND_WRAP = 2 ^ 51
  -- expires (which is emptyAt until a refund), early, num, den; then, after a
  -- refund, emptyAt and refunded. The short form fits a 32-byte allocation.
  local SHORT, LONG = '<I7I7I7I7', '<I7I7I7I7I7I7'

  local function decode(value)
    if value then
      local expires, early, num, den = unpackFields(SHORT, value)
      if expires > now then
        local emptyAt, refunded, whole, part = expires, 0, 0, 0
        if #value > 28 then emptyAt, refunded = unpackFields('<I7I7', value, 29) end
        if emptyAt > now then whole, part = divide(emptyAt - now - 1, num, num - early, den) end
        return {whole, part, num, den, emptyAt, early, expires, refunded}
      end
    end
    return {0, 0, 1, 1, 0, 0, 0, 0}
  end

  local function encode(b)
    local expires = b[7]
    if b[8] == 0 then return pack(SHORT, expires, b[6], b[3], b[4]), expires end
    return pack(LONG, expires, b[6], b[3], b[4], b[5], b[8]), expires
  end

  local function minus(whole, part, otherWhole, otherPart, den)
    whole, part = whole - otherWhole, part - otherPart
    if part < 0 then whole, part = whole - 1, part + den end
    if whole < 0 then return 0, 0 end
    return whole, part
  end

  local function setLevel(b, whole, part, num, den)
    local span, rest = divide(whole, den, part, num)
    if rest > 0 then span, rest = span + 1, num - rest end
    b[1], b[2], b[3], b[4], b[5], b[6] = whole, part, num, den, now + span, rest
  end

  local function noteRate(b, rule)
    if b[8] >= REFUND_WRAP and b[8] - REFUND_WRAP <= now then b[8] = 1 end
    if b[7] == 0 or b[3] == rule.num and b[4] == rule.den then return end
    if rule.num / rule.den < b[3] / b[4] then
      b[8] = max(b[8], REFUND_WRAP + b[7]) + 1
    else
      b[8] = max(b[8], 1)
    end
  end

  local function fill(b, rule, cost)
    local whole, part, den = b[1] + cost, b[2], rule.den
    if part > 0 and b[4] ~= den then
      part = divideUp(part, den, 0, b[4])
      if part == den then whole, part = whole + 1, 0 end
    end
    if whole >= rule.ceiling then whole, part = rule.ceiling, 0 end
    setLevel(b, whole, part, rule.num, den)
    local refunded = b[8]
    if refunded == 0 or b[7] < b[5] then b[7] = b[5] end
    return 0, whole, refunded
  end

  local function refund(b, rule, amount, _, at, cost, mark, refundedThen)
    if b[7] == 0 then return end
    if at == 0 then at, cost, mark, refundedThen = now, amount, 0, b[8] end
    local fenced = b[8] >= REFUND_WRAP
    if fenced and refundedThen ~= b[8] then return end
    local num, den, elapsed = b[3], b[4], max(now - at, 0)
    local whole, part = divide(elapsed, num, 0, den)
    if not rule.closed and (num ~= rule.num or den ~= rule.den) then
      local drainedThen = divideUp(elapsed, rule.num, 0, rule.den)
      if whole < drainedThen then whole, part = drainedThen, 0 end
    end
    local since = refundedThen >= REFUND_WRAP and mark or (b[8] - refundedThen) % REFUND_WRAP
    whole, part = minus(max(cost, mark - since), 0, whole, part, den)
    if whole >= amount then whole, part = amount, 0 end
    if whole == 0 and part == 0 then return end
    if not fenced then b[8] = (b[8] + whole + min(part, 1)) % REFUND_WRAP end
    whole, part = minus(b[1], b[2], whole, part, den)
    setLevel(b, whole, part, num, den)
  end

  -- The fraction of the burst, in the counter's own denominator.
  local function spare(b, rule)
    return (divide(rule.spare, b[4], 0, rule.den))
  end

  kinds[1] = {
    decode = decode, encode = encode, refund = refund,

    take = function(b, rule, cost)
      noteRate(b, rule)
      return fill(b, rule, cost)
    end,

    wait = function(b, rule, cost)
      local room = rule.limit - cost
      if b[1] < room then return 0 end
      if room < 0 then return NEVER end
      local whole, part = minus(b[1], b[2], room, spare(b, rule), b[4])
      return divideUp(whole, b[4], part, b[3])
    end,

    report = function(b, rule)
      local remaining = rule.limit - b[1]
      if b[2] > 0 and (rule.spare == 0 or b[2] > spare(b, rule)) then remaining = remaining - 1 end
      return remaining, b[5] - now
    end,
  }

  kinds[2] = {
    decode = decode, encode = encode, refund = refund,

    wait = function(b, rule, cost)
      if cost > rule.ceiling or cost > rule.limit and rule.limit > 0 then return NEVER end
      return max(b[5] - now - rule.period, 0)
    end,

    take = function(b, rule, cost)
      noteRate(b, rule)
      local delay = max(b[5] - now, 0)
      if b[3] ~= rule.num or b[4] ~= rule.den then
        b[4], b[1], b[2] = rule.den, divide(delay, rule.num, 0, rule.den)
      end
      local _, mark, refunded = fill(b, rule, cost)
      return delay, mark, refunded
    end,

    report = function(b, rule)
      local queued = max(b[5] - now, 0)
      if queued > rule.period then return 0, queued end
      local head = queued > 0 and b[3] == rule.num and b[4] == rule.den and b[6] or 0
      return min(divide(rule.period - queued, rule.num, head, rule.den) + 1, MAX_AMOUNT), queued
    end,
  }
end
makers[2] = makers[1]
