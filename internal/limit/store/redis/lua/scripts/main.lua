-- The main script applies the steps of a batch. It first applies the plain steps, which need no
-- function and no table. steps.lua runs only if other steps remain, and guard.lua only if the batch
-- has budgets.
--
-- The reply is an array with the time, 0 or the reason for a refusal, what plain.lua reports, and
-- then what guard.lua does. If steps.lua has run, its own array follows.
--
-- A wide call (see primaries.go) needs two things of this script. It must read every key before its
-- first write. And it must have no #! line, with which Redis would keep it to one slot.
include 'prelude'
include 'read'

-- The reply starts with room for one plain charge.
local reply, replySize = {now, 0, 0}, 2

local guard
if ARGV[ARGUMENT_EXTRA] then
  include 'guard'
  local refusal
  guard, refusal = openGuard(cmsgpack.unpack(ARGV[ARGUMENT_EXTRA]))
  if refusal then return cmsgpack.pack({now, refusal}) end
end

include 'plain'

local outcomes
if input[INPUT_HAS_OTHERS] or isDeferred then
  include 'steps'
  outcomes = steps
end
if guard then guard.close(reply, replySize) end

include 'write'
if outcomes then return cmsgpack.pack(reply, outcomes) end
return cmsgpack.pack(reply)
