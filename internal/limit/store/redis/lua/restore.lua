-- Puts a node's copies of one hash's counters back, and returns how many of them changed a
-- counter, or -1 if the epoch has ended meanwhile. KEYS has the hash, then for a sliding log
-- each counter's list, and then the marker. restore.go describes the arguments.
local restore = guard
local marker = openMarker(restore.node, restore.epoch, 0)
if not marker.isCurrent then return -1 end
local budgets = makeBudgets(marker)

for _, rule in ipairs(rules) do
  makers[rule.kind]()
  rule.kind = kinds[rule.kind]
end
local rule, logRule = rules[1], rules[2]

readCounters()
-- An old primary may have gone on giving stamps after this epoch began.
marker.stamp = max(marker.stamp, restore.newest)
local stamp, written, count = pack('<I7', marker.nextStamp()), {}, 0
for n, copy in ipairs(restore.copies) do
  local size = #copy - 7
  local copied, known = unpackFields('<I7', copy, size + 1), rule.kind.decode(copy, rule)
  local base = budgets.baseOf(stored[1][n + 1], size)
  if known[1] > 0 and (copied < marker.epoch or not restore.mayHaveEpoch) and copied > (base and unpackFields('<I7', base) or 0) then
    local counter, included = counters[n], rule.kind.decode(base and string.sub(base, 8), rule)
    for slot = 2, #known do
      counter[slot] = min(max(counter[slot] + known[slot] - included[slot], 0), MAX_USED)
    end
    counter[1] = max(counter[1], known[1])
    if logRule then budgets.matchLog(logRule.kind.open(KEYS[n + 1], logRule), logRule, counter) end
    written[n] = rule.kind.encode(counter) .. stamp .. pack('<I7', copied) .. string.sub(copy, 1, size)
    changed[n], count = true, count + 1
  end
end
writeCounters(written)

-- The other nodes go on waiting for as long as one is still at work.
if marker.hold > 0 then
  local clock = call('TIME')
  marker.hold = clock[1] * 1e6 + clock[2] + restore.hold
end
marker.save()
return count
