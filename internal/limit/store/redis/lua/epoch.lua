-- Each lane has a marker: a hash that shows whether Redis still has all the usage of budgets that
-- it has reported to the nodes. The marker is the last of KEYS. Its fields are:
--
--   state   the epoch, the last stamp, when the hold ends (or 0), the number of nodes that the hold
--           waits for, when the epoch began, and when the nodes' fields are next pruned
--   alone   the expiry of a node's claim to be the only node, and then that node's name
--   nNODE   the last stamp that was given to that node, and the time of its last heartbeat
--
-- A stamp orders the changes to budgets. It follows the clock, but never goes back. An epoch is
-- named by its first stamp, and a new epoch begins whenever Redis has lost data. During a hold the
-- nodes are restoring their copies, and no budget may be charged.
local MARKER_STATE <const> = '<I7I7I7I7I7I7'

-- Reads the marker for a node, which passes the epoch and the last stamp (logical time) that it has
-- seen.
local function openMarker(node, epoch, seen)
  local key = KEYS[#KEYS]
  local values = call('HMGET', key, 'state', node)
  local marker = {
    key = key, own = values[2],
    epoch = 0, stamp = 0, hold = 0, awaited = 0, began = 0, pruneAt = 0,
  }
  if values[1] then
    marker.epoch, marker.stamp, marker.hold, marker.awaited, marker.began, marker.pruneAt =
      unpackFields(MARKER_STATE, values[1])
  end

  -- After a failover to a replica that lagged, the marker exists, but lacks the last stamp that
  -- Redis gave this node.
  marker.isBehind = (marker.own and unpackFields('<I7', marker.own) or 0) < seen
  marker.isCurrent = marker.epoch == epoch and not marker.isBehind

  function marker.nextStamp()
    marker.stamp = math.max(marker.stamp + 1, now)
    return marker.stamp
  end

  -- Writes the state field, together with any further fields and values that are passed.
  function marker.save(...)
    local state = pack(MARKER_STATE,
      marker.epoch, marker.stamp, marker.hold, marker.awaited, marker.began, marker.pruneAt)
    call('HSET', key, 'state', state, ...)
  end

  return marker
end
