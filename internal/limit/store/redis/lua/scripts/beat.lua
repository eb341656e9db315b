-- This script is one node's heartbeat on a lane's marker (see epoch.lua). If it finds that Redis
-- has lost data, it begins a new epoch, and blocks charges to budgets until every node has restored
-- its copy. keeper.heartbeat in Go describes the arguments and the reply.
include 'prelude'
include 'expiry'
include 'epoch'

local max = math.max
local beat = cmsgpack.unpack(ARGV[ARGUMENT_EXTRA])

local EPOCH_MARGIN <const> = 1e6
local PRUNE_EVERY <const> = 60e6
local MARKER_LIFE <const> = 400 * 86400e6

-- The marker's timeouts follow the real time, even where a test sets `now`.
local clock = call('TIME')
local time = clock[1] * 1e6 + clock[2]

local marker = openMarker(beat.node, beat.epoch, beat.seen)

-- A node that was away for long may find its field pruned, which does not mean that data was lost.
local isBehind = marker.isBehind and (marker.own or not beat.wasAway)
local foundLoss = marker.epoch < beat.epoch
  or marker.epoch == beat.epoch and (isBehind or beat.missesHash)
if marker.epoch == 0 or foundLoss then
  -- The margin puts the epoch after the stamps (logical times) that only other nodes saw, even if
  -- this clock is behind.
  marker.stamp = max(marker.stamp, beat.epoch, beat.seen, now) + EPOCH_MARGIN
  marker.epoch = marker.stamp
  marker.began = time
  marker.hold, marker.awaited = 0, 0
  if beat.epoch == 0 and beat.firstHold > 0 then marker.hold = time + beat.firstHold end
end

-- Calls visit(field, stamp, lastBeat) for each node in the marker.
local function eachNode(visit)
  local fields = call('HGETALL', marker.key)
  for i = 1, #fields, 2 do
    if string.sub(fields[i], 1, 1) == 'n' then
      visit(fields[i], unpackFields('<I7I7', fields[i + 1]))
    end
  end
end

-- Counts the nodes that have nothing left to restore since the last loss of data: those that have
-- restored their copies, and new nodes.
local function countCurrent()
  local count = 0
  eachNode(function(_, stamp)
    if stamp >= marker.epoch then count = count + 1 end
  end)
  return count
end

-- The first node that must restore starts the hold, during which no budget may be charged. A new
-- node has no copy, so it raises the number of awaited nodes, and cannot stand in for a node that
-- has a copy.
local mustRestore = beat.epoch > 0 and beat.epoch ~= marker.epoch
if mustRestore and marker.awaited == 0 and time < marker.began + beat.hold then
  marker.hold = time + beat.hold
  marker.awaited = max(beat.awaited, 1) + countCurrent()
elseif beat.epoch == 0 and marker.hold > 0 and marker.awaited > 0 and not marker.own then
  marker.awaited = marker.awaited + 1
end

-- Record the heartbeat only once the node has restored its copy, since countCurrent counts these
-- records.
if not mustRestore then
  call('HSET', marker.key, beat.node, pack('<I7I7', marker.nextStamp(), time))
end

if marker.hold > 0
  and (time >= marker.hold or marker.awaited > 0 and countCurrent() >= marker.awaited) then
  marker.hold = 0
end

local prunes = time >= marker.pruneAt
if prunes then
  marker.pruneAt = time + PRUNE_EVERY
  eachNode(function(field, _, lastBeat)
    if lastBeat + beat.rosterLife < time then call('HDEL', marker.key, field) end
  end)
end
marker.save()
if prunes then expireAt(marker.key, now + MARKER_LIFE) end

local claim = call('HGET', marker.key, 'alone')
local anotherIsAlone = claim and string.sub(claim, NUMBER_SIZE + 1) ~= beat.node
  and unpackFields('<I7', claim) > time
local isAlone = beat.isAlone and not anotherIsAlone
if isAlone then
  call('HSET', marker.key, 'alone', pack('<I7', time + beat.claimLife) .. beat.node)
elseif claim and not anotherIsAlone then
  call('HDEL', marker.key, 'alone')
end
if beat.isLeaving then call('HDEL', marker.key, beat.node) end

-- Every field of the marker belongs to a node, except 'state' and, if there is a claim, 'alone'.
local roster = call('HLEN', marker.key) - ((isAlone or anotherIsAlone) and 2 or 1)
local sinceLoss = marker.awaited > 0 and max(time - marker.began, 0) or NO_LOSS
return {
  marker.epoch,
  marker.stamp,
  mustRestore and 1 or 0,
  marker.hold,
  roster,
  anotherIsAlone and 1 or 0,
  sinceLoss,
}
