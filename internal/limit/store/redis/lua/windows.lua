-- A fixed window is {expires, used}, and a sliding one {expires, used, previous}.
makers[3] = function()
  local function windowEnd(rule)
    return rule.calendarEnd or now - now % rule.period + rule.period
  end

  local function refund(w, rule, amount, _, at, _, mark)
    if at == 0 or mark == w[1] then
      w[2] = max(w[2] - amount, 0)
    elseif w[3] and mark == w[1] - rule.period then
      w[3] = max(w[3] - amount, 0)
    end
  end

  kinds[3] = {
    refund = refund,

    decode = function(value)
      if value then
        local expires, used = unpackFields('<I7I7', value)
        if expires > now then return {expires, used} end
      end
      return {0, 0}
    end,

    encode = function(w)
      return pack('<I7I7', w[1], w[2]), w[1]
    end,

    wait = function(w, rule, cost)
      if w[2] + cost <= rule.limit then return 0 end
      if cost > rule.limit then return NEVER end
      return w[1] - now
    end,

    take = function(w, rule, cost)
      if w[1] == 0 then w[1] = windowEnd(rule) end
      local used = w[2] + cost
      w[2] = used < MAX_USED and used or MAX_USED
      return 0, w[1], 0
    end,

    report = function(w, rule)
      return rule.limit - w[2], (w[1] == 0 and windowEnd(rule) or w[1]) - now
    end,
  }

  local function slidingUsed(w, period)
    if w[3] == 0 then return w[2] end
    return w[2] + divideUp(w[3], min(w[1] - period - now, period), 0, period)
  end

  kinds[4] = {
    refund = refund,

    decode = function(value, rule)
      if value then
        local expires, used, previous = unpackFields('<I7I7I7', value)
        if expires - rule.period > now then return {expires, used, previous} end
        if expires > now then return {expires + rule.period, 0, used} end
      end
      return {0, 0, 0}
    end,

    encode = function(w)
      return pack('<I7I7I7', w[1], w[2], w[3]), w[1]
    end,

    wait = function(w, rule, cost)
      local room, period = rule.limit - cost, rule.period
      if room < 0 then return NEVER end
      if slidingUsed(w, period) <= room then return 0 end
      if w[2] <= room then return w[1] - period - divide(room - w[2], period, 0, w[3]) - now end
      return w[1] - divide(room, period, 0, w[2]) - now
    end,

    take = function(w, rule, cost)
      if w[1] == 0 then w[1] = windowEnd(rule) + rule.period end
      w[2] = min(w[2] + cost, MAX_USED)
      return 0, w[1], 0
    end,

    report = function(w, rule)
      local reset = w[2] > 0 and w[1] - now or w[3] > 0 and w[1] - rule.period - now or 0
      return rule.limit - slidingUsed(w, rule.period), reset
    end,
  }
end
makers[4] = makers[3]
