-- The value of a budget's counter is that of its window, and then the stamp of its last change.
-- One that has lived through a loss goes on with its base: the stamp and the window of the
-- newest state from before the loss that it includes. A node that knows a newer state adds the
-- difference, so the order in which nodes restore does not matter, and later charges are kept.
--
-- A sliding log is a list, so its total and expiry are also kept in a record like a fixed window's.
local function makeBudgets(marker)
  -- A value that has no stamp is older than any that has.
  local UNSTAMPED = 1
  local budgets = {}

  -- Gives a value's base, or nil. size is that of its window.
  function budgets.baseOf(value, size)
    if not value or unpackFields('<I7', value) <= now then return nil end
    local stamp = #value > size and unpackFields('<I7', value, size + 1) or UNSTAMPED
    if stamp < marker.epoch then return pack('<I7', stamp) .. string.sub(value, 1, size) end
    return #value > size + 7 and string.sub(value, size + 8) or nil
  end

  -- Brings a log to its record's total. What it lacks becomes one entry, at the time of the newest.
  function budgets.matchLog(log, rule, record)
    local lacking = record[2] - log.total
    if lacking > 0 then
      local present = now
      now = min(record[1] - rule.period, present)
      rule.kind.take(log, rule, lacking)
      now = present
    end
    while log.total > record[2] do
      rule.kind.refund(log, rule, log.total - record[2], 0, 0)
    end
  end

  return budgets
end
