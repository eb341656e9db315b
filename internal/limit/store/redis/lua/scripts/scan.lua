-- This script reads budgets' counters for a node's copy. It scans the hashes in KEYS in turn, until
-- it has done scan.work units of work. scan.go describes the arguments and the reply.
include 'prelude'
include 'epoch'

local scan = cmsgpack.unpack(ARGV[ARGUMENT_EXTRA])
if not openMarker(scan.node, scan.epoch, scan.seen).isCurrent then return {NOT_CURRENT} end

-- The reply begins with 0 for no refusal and the cursor. One page for each hash follows the cursor.
local REPLY_CURSOR <const> = 2

local reply = {0, '0'}
local cursor, work = scan.cursor, scan.work
for k = 1, #KEYS - 1 do
  local page = call('HSCAN', KEYS[k], cursor, 'COUNT', math.max(work, 1))
  local items = page[2]
  if scan.expected[k] and #items == 0 and call('HLEN', KEYS[k]) == 0 then return {HASH_MISSING} end
  cursor = page[1]
  work = work - scan.workOfHash - #items / 2
  reply[REPLY_CURSOR] = cursor
  reply[REPLY_CURSOR + k] = items
  if cursor ~= '0' or work <= 0 then break end
end
return reply
