-- This script merges a node's copies of one hash's counters back into Redis. It returns how many
-- counters changed, or EPOCH_ENDED if Redis has lost data again meanwhile. KEYS has the hash, then
-- for sliding logs each counter's list, and then the marker. restore.go describes the arguments.
include 'prelude'
include 'arithmetic'
include 'epoch'
include 'budgets'

local restore = cmsgpack.unpack(ARGV[ARGUMENT_EXTRA])
local marker = openMarker(restore.node, restore.epoch, 0)
if not marker.isCurrent then return EPOCH_ENDED end

local rules = cmsgpack.unpack(ARGV[ARGUMENT_FULL])
for _, rule in ipairs(rules) do
  rule.kind = makeKind(rule.kind)
end
-- There is a second rule only if the hash has the records of sliding logs.
local rule, logRule = rules[1], rules[2]

include 'read'

-- An old primary may have gone on making changes after this epoch began, so the copies may have
-- later stamps (logical times) than the marker.
marker.stamp = max(marker.stamp, restore.newest)
local stamp = pack('<I7', marker.nextStamp())
local restored = 0
for n, copy in ipairs(restore.copies) do
  -- A copy is a window of `size` bytes, and then its stamp.
  local size = #copy - NUMBER_SIZE
  local copyStamp = unpackFields('<I7', copy, size + 1)
  local known = rule.kind.decode(copy, rule)
  local base = baseOf(values[n], size, marker.epoch)
  local isFromBeforeLoss = copyStamp < marker.epoch or not restore.mayHaveEpoch
  local isNewer = copyStamp > (base and unpackFields('<I7', base) or 0)
  if known[WINDOW_EXPIRES] > 0 and isFromBeforeLoss and isNewer then
    local counter = rule.kind.decode(values[n], rule)
    local included = rule.kind.decode(base and string.sub(base, NUMBER_SIZE + 1), rule)
    for slot = USED, #known do
      counter[slot] = min(max(counter[slot] + known[slot] - included[slot], 0), MAX_USED)
    end
    counter[WINDOW_EXPIRES] = max(counter[WINDOW_EXPIRES], known[WINDOW_EXPIRES])
    if logRule then matchLog(logRule.kind.open(KEYS[n + 1], logRule), logRule, counter) end
    local newBase = pack('<I7', copyStamp) .. string.sub(copy, 1, size)
    local window, expires = rule.kind.encode(counter)
    values[n], expiries[n] = window .. stamp .. newBase, expires
    restored = restored + 1
  end
end
include 'write'

-- Extend the time for which budgets are blocked, so that the other nodes keep waiting while this
-- node is still restoring.
if marker.hold > 0 then
  local clock = call('TIME')
  marker.hold = clock[1] * 1e6 + clock[2] + restore.hold
end
marker.save()
return restored
