-- A batch that has budgets comes with a guard, which request.go describes. The whole batch is
-- refused if the lane's marker shows that Redis has lost data, or that nodes are still restoring
-- it. Otherwise each change gets a stamp (a logical time), and the batch's reply ends with the
-- value of each budget's counter, for the node's copy.
local GUARD_NODE <const> = 1
local GUARD_EPOCH <const> = 2
local GUARD_SEEN <const> = 3
local GUARD_HASHES <const> = 4
local GUARD_LOGS <const> = 5

-- The guard's two lists have GUARD_ITEM_SIZE values for each item. A hash's item begins with its
-- group, and a log's with its record's counter. These are the offsets of the other values.
local HASH_FIRST_COUNTER <const> = 1
local HASH_MUST_EXIST <const> = 2
local LOG_COUNTER <const> = 1
local LOG_RULE <const> = 2

-- A budget's fixed window that has lived through no loss of data is three numbers: its expiry, its
-- usage, and the stamp of its last change.
local PLAIN_BUDGET <const> = '<I7I7I7'
local PLAIN_BUDGET_SIZE <const> = 3 * NUMBER_SIZE
local PLAIN_STAMP_AT <const> = 2 * NUMBER_SIZE + 1

-- Checks that Redis has lost no budgets. Returns the reason for a refusal, or else nil and a
-- function to call with the reply after the steps. That function completes the reply, and returns
-- the values to write for the changed budgets, by counter number.
local function openGuard(guard)
  local node, hashes, logs = guard[GUARD_NODE], guard[GUARD_HASHES], guard[GUARD_LOGS]
  local marker = openMarker(node, guard[GUARD_EPOCH], guard[GUARD_SEEN])
  if not (marker.isCurrent and marker.own) or marker.hold > 0 then return NOT_CURRENT end
  for i = 1, #hashes, GUARD_ITEM_SIZE do
    if hashes[i + HASH_MUST_EXIST] and not stored[hashes[i]][STORED_HOUSEKEEPING] then
      return HASH_MISSING
    end
  end
  local budgets = makeBudgets(marker)

  -- A sliding log that Redis has evicted is rebuilt from its record, the hash field that has its
  -- total.
  for i = 1, #logs, GUARD_ITEM_SIZE do
    local record, log = counters[logs[i]], counters[logs[i + LOG_COUNTER]]
    if log.size == 0 then budgets.matchLog(log, rules[logs[i + LOG_RULE]], record) end
  end

  -- Copies each sliding log's total and expiry to its record.
  local function updateRecords()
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
  end

  return nil, function(reply)
    updateRecords()
    local written, last, epoch = {}, #reply, marker.epoch
    -- All changes of the batch share one stamp (logical time). It is kept both packed and as a
    -- number.
    local stamp, stampNumber
    for i = 1, #hashes, GUARD_ITEM_SIZE do
      local group, values = groups[hashes[i]], stored[hashes[i]]
      local n = hashes[i + HASH_FIRST_COUNTER]
      local rule = rules[group[GROUP_RULE]]
      for position = FIRST_FIELD, #group do
        local counter, value = counters[n], values[position]
        -- A reset stores an empty window, so that no node's older copy is restored over it after a
        -- loss of data.
        if counter.wasReset and counter[WINDOW_EXPIRES] == 0 then
          rule.kind.take(counter, rule, 0)
          changed[n] = true
        end
        if changed[n] and counter[WINDOW_EXPIRES] > 0 then
          if not stamp then
            stampNumber = marker.nextStamp()
            stamp = pack('<I7', stampNumber)
          end
          -- Most counters are fixed windows that have lived through no loss of data, whose value
          -- takes one call to make.
          local isPlain = not (counter[PREVIOUS] or counter.wasReset) and (not value
            or #value == PLAIN_BUDGET_SIZE and unpackFields('<I7', value, PLAIN_STAMP_AT) >= epoch)
          if isPlain then
            value = pack(PLAIN_BUDGET, counter[WINDOW_EXPIRES], counter[USED], stampNumber)
            written[n] = value
          else
            local window = rule.kind.encode(counter)
            local base = counter.wasReset and stamp .. window or budgets.baseOf(value, #window)
            value = window .. stamp
            written[n] = base and value .. base or value
          end
        end
        n = n + 1
        last = last + 1
        reply[last] = value or ''
      end
    end
    reply[last + 1] = stamp and marker.stamp or 0
    if stamp then marker.save(node, stamp .. string.sub(marker.own, NUMBER_SIZE + 1)) end
    return written
  end
end
