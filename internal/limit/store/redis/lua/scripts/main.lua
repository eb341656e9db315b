-- The main script applies the steps of a batch. It first applies the plain steps, which need no
-- function and no table. The rest of the script runs only if other steps remain, or if the batch has
-- budgets.
include 'prelude'

-- `steps` is one flat array; request.go describes it. A step is a head, then TICKET_SIZE values if
-- it has a ticket, and then CHARGE_SIZE numbers for each charge. The ticket's values lie at these
-- offsets from the head. Try and Undo have their receipts in place of the life.
local AT_ACTION <const> = 1
local AT_RECORD <const> = 2
local AT_LIFE <const> = 3
local AT_RECEIPTS <const> = AT_LIFE
local AT_HOLDER <const> = 4

-- A charge begins with its counter's number, and has its rule's number and its cost at these
-- offsets.
local AT_RULE <const> = 1
local AT_COST <const> = 2

-- The reply is the same array, overwritten in place, and then the time. A charge's first number
-- becomes its verdict: 0 if it fits but was not charged, a wait, NEVER, VERDICT_SKIPPED, or
-- VERDICT_CHARGED minus its delay. Its other two numbers, at these offsets, become what remains and
-- the time until the reset.
local AT_REMAINING <const> = 1
local AT_RESET <const> = 2

-- A run is a series of equal steps that is sent once. If a token bucket admits the whole run, the
-- head becomes the bucket's level in units of 1/den, and the charge has the last step's numbers.
-- Otherwise the head becomes RUN_SPLIT, and each step's numbers follow the time.
local steps = input[INPUT_STEPS]
local reply, stepsSize = steps, #steps

include 'read'

local guard
if ARGV[ARGUMENT_EXTRA] then
  include 'guard'
  local refusal
  guard, refusal = openGuard(cmsgpack.unpack(ARGV[ARGUMENT_EXTRA]))
  if refusal then return cmsgpack.pack({now, refusal}) end
end

include 'plain'

reply[stepsSize + 1] = now
if deferred then
  include 'steps'
end
if guard then guard.close(reply) end

include 'write'
return cmsgpack.pack(reply)
