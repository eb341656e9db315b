-- A batch that has budgets comes with a guard, which request.go describes. It is refused whole
-- unless the marker is current. Otherwise its changes are stamped, and its reply ends with the
-- value of each budget's counter, for the node's copy.

-- Gives the reason for a refusal, or else a function to call after the steps. That gives the
-- value to write for each changed counter.
local function openGuard()
  local node, hashes, logs = guard[1], guard[4], guard[5]
  local marker = openMarker(node, guard[2], guard[3])
  if not (marker.isCurrent and marker.own) or marker.hold > 0 then return NOT_CURRENT end
  for i = 1, #hashes, 3 do
    if hashes[i + 2] and not stored[hashes[i]][1] then return HASH_MISSING end
  end
  local budgets = makeBudgets(marker)

  -- A log that Redis evicted comes back from its record.
  for i = 1, #logs, 3 do
    local record, log = counters[logs[i]], counters[logs[i + 1]]
    if log.size == 0 then budgets.matchLog(log, rules[logs[i + 2]], record) end
  end

  local function updateRecords()
    for i = 1, #logs, 3 do
      local n, log, period = logs[i], counters[logs[i + 1]], rules[logs[i + 2]].period
      local record, expires = counters[n], (log.size > 0 and log.newestAt or now) + period
      if log.wasReset or record[2] ~= log.total or log.size > 0 and record[1] ~= expires then
        record[1], record[2], record.wasReset, changed[n] = expires, log.total, log.wasReset, true
      end
    end
  end

  return nil, function(reply)
    updateRecords()
    local written, stamp, stampNumber, last, epoch = {}, nil, nil, #reply, marker.epoch
    for i = 1, #hashes, 3 do
      local group, values, n = groups[hashes[i]], stored[hashes[i]], hashes[i + 1]
      local rule = rules[group[1]]
      for position = 2, #group do
        local counter, value = counters[n], values[position]
        -- A reset leaves an empty window, whose base is newer than anything that could be restored.
        if counter.wasReset and counter[1] == 0 then
          rule.kind.take(counter, rule, 0)
          changed[n] = true
        end
        if changed[n] and counter[1] > 0 then
          if not stamp then
            stampNumber = marker.nextStamp()
            stamp = pack('<I7', stampNumber)
          end
          -- Most counters are fixed windows with no base, whose value takes one call to make.
          local isPlain = not (counter[3] or counter.wasReset) and (not value or #value == 21 and unpackFields('<I7', value, 15) >= epoch)
          if isPlain then
            value = pack('<I7I7I7', counter[1], counter[2], stampNumber)
            written[n] = value
          else
            local window = rule.kind.encode(counter)
            local base = counter.wasReset and stamp .. window or budgets.baseOf(value, #window)
            value = window .. stamp
            written[n] = base and value .. base or value
          end
        end
        last, n = last + 1, n + 1
        reply[last] = value or ''
      end
    end
    reply[last + 1] = stamp and marker.stamp or 0
    if stamp then marker.save(node, stamp .. string.sub(marker.own, 8)) end
    return written
  end
end
