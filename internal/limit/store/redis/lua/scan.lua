-- Reads budgets' counters for a node's copy, from the hashes in KEYS in turn, until it has
-- done a certain amount of work. scan.go describes the arguments and the reply.
local scan = guard
if not openMarker(scan.node, scan.epoch, scan.seen).isCurrent then return {NOT_CURRENT} end

local reply, cursor, work = {0, '0'}, scan.cursor, scan.work
for k = 1, #KEYS - 1 do
  local page = call('HSCAN', KEYS[k], cursor, 'COUNT', max(work, 1))
  if scan.expected[k] and #page[2] == 0 and call('HLEN', KEYS[k]) == 0 then return {HASH_MISSING} end
  cursor, work = page[1], work - scan.workOfHash - #page[2] / 2
  reply[2], reply[k + 2] = cursor, page[2]
  if cursor ~= '0' or work <= 0 then break end
end
return reply
