-- A budget's counter is stored as its window, followed by the stamp (logical time) of its last
-- change. A counter that has lived through a loss of data is followed by a base too: the stamp and
-- the window of the newest state from before the loss that the counter includes. A node that knows
-- a newer state adds the difference from the base. So the order in which nodes restore does not
-- matter, and charges made after the loss are kept.
--
-- A sliding log is a list, so its total and expiry are also kept in a record, which has the form of
-- a fixed window.

-- Returns the base of a stored value (the newest state from before the last loss of data that it
-- includes), or nil. size is the length of the value's window in bytes, and epoch is the marker's. A
-- value from before the loss is its own base. A value with no stamp counts as older than any stamped
-- value.
local function baseOf(value, size, epoch)
  if not value or unpackFields('<I7', value) <= now then return nil end
  local stamp = #value > size and unpackFields('<I7', value, size + 1) or UNSTAMPED
  if stamp < epoch then return pack('<I7', stamp) .. string.sub(value, 1, size) end
  return #value > size + NUMBER_SIZE and string.sub(value, size + NUMBER_SIZE + 1) or nil
end

-- Changes a sliding log so that its total equals the total in its record, the hash field that backs
-- the log up. Missing usage becomes one entry, at the time of the newest admission that the record
-- knows of.
local function matchLog(log, rule, record)
  local lacking = record[USED] - log.total
  if lacking > 0 then
    local present = now
    now = math.min(record[WINDOW_EXPIRES] - rule.period, present)
    rule.kind.take(log, rule, lacking)
    now = present
  end
  while log.total > record[USED] do
    rule.kind.refund(log, rule, log.total - record[USED], 0, 0)
  end
end
