-- Each lane has a marker, a hash that shows whether Redis still has all that it told the
-- nodes about budgets. It is the last of KEYS. Its fields are:
--
--   state   the epoch, the last stamp, and the hold: until when, for how many nodes, and when
--           the epoch began and the nodes' fields are next pruned
--   alone   a node that takes itself for the only one, and until when
--   nNODE   the last stamp that was given to that node, and the time of its last beat
--
-- A stamp orders the changes of budgets. It follows the clock, but never goes back. An epoch
-- is named by its first stamp, and a new one begins whenever data was lost. While there is a
-- hold, the nodes are restoring their copies, and no budget may be charged.
local function openMarker(node, epoch, seen)
  local STATE, key = '<I7I7I7I7I7I7', KEYS[#KEYS]
  local values = call('HMGET', key, 'state', node)
  local marker = {key = key, own = values[2], epoch = 0, stamp = 0, hold = 0, awaited = 0, began = 0, pruneAt = 0}
  if values[1] then
    marker.epoch, marker.stamp, marker.hold, marker.awaited, marker.began, marker.pruneAt = unpackFields(STATE, values[1])
  end

  -- A replica that lagged has the marker, but not the last stamp that the node was given.
  marker.isBehind = (marker.own and unpackFields('<I7', marker.own) or 0) < seen
  marker.isCurrent = marker.epoch == epoch and not marker.isBehind

  function marker.nextStamp()
    marker.stamp = max(marker.stamp + 1, now)
    return marker.stamp
  end

  -- Saves the state, and any further fields and values.
  function marker.save(...)
    call('HSET', key, 'state', pack(STATE, marker.epoch, marker.stamp, marker.hold, marker.awaited, marker.began, marker.pruneAt), ...)
  end

  return marker
end

-- Why a script refused to touch budgets. See keeper.go.
local NOT_CURRENT, HASH_MISSING = 1, 2
