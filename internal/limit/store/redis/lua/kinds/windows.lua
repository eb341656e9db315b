-- The fixed window and the sliding window.
--
-- A decoded window is an array with these slots, which are stored in the same order. Only a
-- sliding window has PREVIOUS, the usage of the window before the current one.
local WINDOW_EXPIRES <const> = 1
local USED <const> = 2
local PREVIOUS <const> = 3

local FIXED_WINDOW_FORM <const> = '<I7I7'
local SLIDING_WINDOW_FORM <const> = '<I7I7I7'

makers[KIND_FIXED_WINDOW] = function()
  -- Returns the end of the window that contains now. steps.lua sets calendarEnd.
  local function windowEnd(rule)
    return rule.calendarEnd or now - now % rule.period + rule.period
  end

  -- Gives the amount back to the window that was charged, whose expiry is the receipt's mark.
  local function refund(window, rule, amount, _, at, _, mark)
    if at == 0 or mark == window[WINDOW_EXPIRES] then
      window[USED] = max(window[USED] - amount, 0)
    elseif window[PREVIOUS] and mark == window[WINDOW_EXPIRES] - rule.period then
      window[PREVIOUS] = max(window[PREVIOUS] - amount, 0)
    end
  end

  kinds[KIND_FIXED_WINDOW] = {
    refund = refund,

    decode = function(value)
      if value then
        local expires, used = unpackFields(FIXED_WINDOW_FORM, value)
        if expires > now then return {expires, used} end
      end
      return {0, 0}
    end,

    encode = function(window)
      local expires = window[WINDOW_EXPIRES]
      return pack(FIXED_WINDOW_FORM, expires, window[USED]), expires
    end,

    wait = function(window, rule, cost)
      if window[USED] + cost <= rule.limit then return 0 end
      if cost > rule.limit then return NEVER end
      return window[WINDOW_EXPIRES] - now
    end,

    take = function(window, rule, cost)
      if window[WINDOW_EXPIRES] == 0 then window[WINDOW_EXPIRES] = windowEnd(rule) end
      local used = window[USED] + cost
      window[USED] = used < MAX_USED and used or MAX_USED
      return 0, window[WINDOW_EXPIRES], 0
    end,

    report = function(window, rule)
      local ends = window[WINDOW_EXPIRES]
      if ends == 0 then ends = windowEnd(rule) end
      return rule.limit - window[USED], ends - now
    end,
  }

  -- Returns the current window's usage, plus the share of the previous one's that still counts.
  local function slidingUsed(window, period)
    if window[PREVIOUS] == 0 then return window[USED] end
    local overlap = min(window[WINDOW_EXPIRES] - period - now, period)
    return window[USED] + divideUp(window[PREVIOUS], overlap, 0, period)
  end

  kinds[KIND_SLIDING_WINDOW] = {
    refund = refund,

    decode = function(value, rule)
      if value then
        local expires, used, previous = unpackFields(SLIDING_WINDOW_FORM, value)
        if expires - rule.period > now then return {expires, used, previous} end
        if expires > now then return {expires + rule.period, 0, used} end
      end
      return {0, 0, 0}
    end,

    encode = function(window)
      local expires = window[WINDOW_EXPIRES]
      return pack(SLIDING_WINDOW_FORM, expires, window[USED], window[PREVIOUS]), expires
    end,

    wait = function(window, rule, cost)
      local room, period = rule.limit - cost, rule.period
      if room < 0 then return NEVER end
      if slidingUsed(window, period) <= room then return 0 end
      local expires, used = window[WINDOW_EXPIRES], window[USED]
      if used <= room then
        return expires - period - divide(room - used, period, 0, window[PREVIOUS]) - now
      end
      return expires - divide(room, period, 0, used) - now
    end,

    take = function(window, rule, cost)
      if window[WINDOW_EXPIRES] == 0 then window[WINDOW_EXPIRES] = windowEnd(rule) + rule.period end
      window[USED] = min(window[USED] + cost, MAX_USED)
      return 0, window[WINDOW_EXPIRES], 0
    end,

    report = function(window, rule)
      local reset = 0
      if window[USED] > 0 then
        reset = window[WINDOW_EXPIRES] - now
      elseif window[PREVIOUS] > 0 then
        reset = window[WINDOW_EXPIRES] - rule.period - now
      end
      return rule.limit - slidingUsed(window, rule.period), reset
    end,
  }
end
makers[KIND_SLIDING_WINDOW] = makers[KIND_FIXED_WINDOW]

if gauges then
  gauges[KIND_FIXED_WINDOW] = function(value)
    local _, used = unpackFields(FIXED_WINDOW_FORM, value)
    return used
  end

  gauges[KIND_SLIDING_WINDOW] = function(value, period, now)
    local expires, used, previous = unpackFields(SLIDING_WINDOW_FORM, value)
    if expires - period <= now then return used end
    return used + previous
  end
end
