-- A batch that has budgets comes with a guard, which request.go describes. The whole batch is
-- refused if the lane's marker shows that Redis has lost data, or that nodes are still restoring
-- it. Otherwise each change gets a stamp (a logical time), and the batch's reply ends with the
-- value of each budget's counter, for the node's copy.
local GUARD_NODE <const> = 1
local GUARD_EPOCH <const> = 2
local GUARD_SEEN <const> = 3
local GUARD_HASHES <const> = 4
local GUARD_LOGS <const> = 5

-- The guard's two lists have a fixed number of values for each item. A hash's item begins with its
-- group, and a log's with its record's counter. These are the offsets of the other values.
local HASH_FIRST_COUNTER <const> = 1
local HASH_MUST_EXIST <const> = 2
local LOG_COUNTER <const> = 1
local LOG_RULE <const> = 2

-- A budget's fixed window that has lived through no loss of data is three numbers: its expiry, its
-- usage, and the stamp of its last change.
local PLAIN_BUDGET_SIZE <const> = 3 * NUMBER_SIZE
local PLAIN_STAMP_AT <const> = 2 * NUMBER_SIZE + 1

include 'epoch'
include 'budgets'

-- Checks that Redis has lost no budgets. Returns the functions that the rest of the script calls, or
-- else nil and the reason for a refusal.
local function openGuard(arguments)
  local node, hashes, logs = arguments[GUARD_NODE], arguments[GUARD_HASHES], arguments[GUARD_LOGS]
  local marker = openMarker(node, arguments[GUARD_EPOCH], arguments[GUARD_SEEN])
  if not (marker.isCurrent and marker.own) or marker.hold > 0 then return nil, NOT_CURRENT end
  for i = 1, #hashes, GUARD_ITEM_SIZE do
    if hashes[i + HASH_MUST_EXIST] and not stored[hashes[i]][STORED_HOUSEKEEPING] then
      return nil, HASH_MISSING
    end
  end

  -- wasReset is the set of the counters that a step has reset.
  local wasReset = {}

  -- Adds each sliding log's record, the hash field that has its total, to a set of counters.
  local function addRecords(set)
    for i = 1, #logs, GUARD_ITEM_SIZE do
      set[logs[i]] = true
    end
  end

  -- Rebuilds each sliding log that Redis has evicted from its record.
  local function rebuildLogs(counters, rules)
    for i = 1, #logs, GUARD_ITEM_SIZE do
      local record, log = counters[logs[i]], counters[logs[i + LOG_COUNTER]]
      if log.size == 0 then matchLog(log, rules[logs[i + LOG_RULE]], record) end
    end
  end

  -- Runs at the end of steps.lua. It copies each sliding log's total and expiry to its record. For a
  -- reset it stores an empty window, so that no node's older copy is restored over the reset after a
  -- loss of data.
  local function noteChanges(counters, changed, rules, ruleOf)
    for i = 1, #logs, GUARD_ITEM_SIZE do
      local n = logs[i]
      local record, log = counters[n], counters[logs[i + LOG_COUNTER]]
      local expires = (log.size > 0 and log.newestAt or now) + rules[logs[i + LOG_RULE]].period
      if log.wasReset or record[USED] ~= log.total
        or log.size > 0 and record[WINDOW_EXPIRES] ~= expires then
        record[WINDOW_EXPIRES] = expires
        record[USED] = log.total
        record.wasReset = log.wasReset
        changed[n] = true
      end
    end
    for i = 1, #hashes, GUARD_ITEM_SIZE do
      local first = hashes[i + HASH_FIRST_COUNTER]
      for n = first, first + #stored[hashes[i]] - STORED_HOUSEKEEPING - 1 do
        local counter = counters[n]
        if counter and counter.wasReset then
          if counter[WINDOW_EXPIRES] == 0 then ruleOf[n].kind.take(counter, ruleOf[n], 0) end
          changed[n], wasReset[n] = true, true
        end
      end
    end
  end

  -- Runs after all steps. It stamps the changed budgets' values, and appends to the reply, which
  -- ends at `last`.
  local function close(reply, last)
    local epoch = marker.epoch
    -- All changes of the batch share one stamp (logical time).
    local stamp
    for i = 1, #hashes, GUARD_ITEM_SIZE do
      local read, n = stored[hashes[i]], hashes[i + HASH_FIRST_COUNTER]
      for position = STORED_HOUSEKEEPING + 1, #read do
        local value = read[position]
        if expiries[n] then
          stamp = stamp or pack('<I7', marker.nextStamp())
          local window, base = values[n], nil
          if wasReset[n] then
            base = stamp .. window
          elseif value and (#value ~= PLAIN_BUDGET_SIZE or #window ~= PLAIN_STAMP_AT - 1
            or unpackFields('<I7', value, PLAIN_STAMP_AT) < epoch) then
            base = baseOf(value, #window, epoch)
          end
          value = base and window .. stamp .. base or window .. stamp
          values[n] = value
        end
        n = n + 1
        last = last + 1
        reply[last] = value or ''
      end
    end
    reply[last + 1] = stamp and marker.stamp or 0
    if stamp then marker.save(node, stamp .. string.sub(marker.own, NUMBER_SIZE + 1)) end
  end

  return {addRecords = addRecords, rebuildLogs = rebuildLogs, noteChanges = noteChanges, close = close}
end
