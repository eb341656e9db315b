-- This file applies the steps that are not plain, and those that plain.lua has deferred, in order. It
-- handles every kind of counter and of step.
--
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

-- The outcomes are the same array, overwritten in place. A charge's first number becomes its
-- verdict: 0 if it fits but was not charged, a wait, NEVER, VERDICT_SKIPPED, or VERDICT_CHARGED minus
-- its delay. Its other two numbers, at these offsets, become what remains and the time until the
-- reset. A run is a series of equal steps that is sent once. Its steps' outcomes are appended.
local AT_REMAINING <const> = 1
local AT_RESET <const> = 2

include 'arithmetic'

local rules, steps, slots = cmsgpack.unpack(ARGV[ARGUMENT_FULL])
for _, rule in ipairs(rules) do
  rule.kind = kinds[rule.kind] or makeKind(rule.kind)
  local edges = rule.edges
  if edges then
    -- Only the node knows time zones, so it sends the edges of the calendar windows around now. If
    -- they miss this server's clock, the batch is refused, and the node tries again.
    if now < edges[1] or now >= edges[#edges] then return cmsgpack.pack({now, CLOCK_MISSED}) end
    for i = #edges, 2, -1 do
      if edges[i] > now then rule.calendarEnd = edges[i] end
    end
  end
end

include 'counters'

-- Returns 0 if the cost fits above the rule's floor, or else a wait or NEVER.
local function judge(counter, rule, cost)
  if rule.closed then return NEVER end
  return rule.kind.wait(counter, rule, cost + rule.floor)
end

-- Writes the outcome of the charge at position i over the charge.
local function report(i, verdict, counter, rule)
  steps[i] = verdict
  if rule.closed or verdict == VERDICT_SKIPPED then
    steps[i + AT_REMAINING], steps[i + AT_RESET] = 0, 0
  else
    steps[i + AT_REMAINING], steps[i + AT_RESET] = rule.kind.report(counter, rule, verdict)
  end
end

-- Charges counter n, for which judge returned `wait`. Returns the verdict, and then the Mark and
-- Refunded of the charge's algorithm.Receipt.
local function take(n, rule, cost, holder, wait)
  if cost == 0 or rule.closed then return wait == 0 and VERDICT_CHARGED or wait, 0, 0 end
  local delay, mark, refunded = rule.kind.take(counters[n], rule, cost, holder)
  changed[n] = true
  return wait == 0 and VERDICT_CHARGED - delay or wait, mark, refunded
end

-- decide keeps each charge's verdict here between its two passes, by offset within the step.
local verdicts = {}

-- Judges the charges at positions first..last, and then makes those that the verdicts allow.
-- Returns their packed receipts if there is a holder and the step was admitted.
local function decide(first, last, holder)
  local admitted = true
  for i = first, last, CHARGE_SIZE do
    local rule, verdict = rules[steps[i + AT_RULE]], 0
    if rule.otherwise and verdicts[i - CHARGE_SIZE - first] == 0 then
      verdict = VERDICT_SKIPPED
    elseif rule.mode < MODE_FORCE then
      if rule.mode == MODE_PARTIAL and not rule.closed then
        local remaining = rule.kind.report(counters[steps[i]], rule)
        steps[i + AT_COST] = min(steps[i + AT_COST], max(remaining, 1))
      end
      verdict = judge(counters[steps[i]], rule, steps[i + AT_COST])
      if verdict ~= 0 and rule.mode == MODE_ENFORCE then
        local following = i + CHARGE_SIZE
        local hasAlternative = following <= last and rules[steps[following + AT_RULE]].otherwise
        if not hasAlternative then admitted = false end
      end
    end
    verdicts[i - first] = verdict
  end

  local receipts = admitted and holder and ''
  for i = first, last, CHARGE_SIZE do
    local n, rule, cost = steps[i], rules[steps[i + AT_RULE]], steps[i + AT_COST]
    local counter, mode, verdict = counters[n], rule.mode, verdicts[i - first]
    local mark, refunded
    if verdict == 0 then
      if mode == MODE_FORCE then
        verdict, mark, refunded = take(n, rule, cost, holder or 0, judge(counter, rule, cost))
      elseif mode == MODE_REFUND then
        if cost > 0 then rule.kind.refund(counter, rule, cost, holder or 0, 0) end
        changed[n] = true
      elseif mode == MODE_RESET then
        if admitted then counter = resetCounter(n) end
      elseif admitted and mode ~= MODE_PEEK then
        verdict, mark, refunded = take(n, rule, cost, holder or 0, 0)
      end
    end
    if receipts then
      receipts = receipts .. pack(RECEIPT, mark and now or 0, cost, mark or 0, refunded or 0)
    end
    report(i, verdict, counter, rule)
  end
  return receipts
end

-- Finishes or renews the ticket with that record, and applies the corrections at positions
-- first..last against the record's receipts. Returns the status in which it found the ticket.
local function redeem(first, last, action, record, life, holder)
  local found, receipts = TICKET_OPEN, record[RECORD_RECEIPTS]
  if record[RECORD_EXPIRES] <= now then
    found = TICKET_GONE
    receipts = ''
  elseif record[RECORD_FINISHED] ~= 0 then
    found = TICKET_FINISHED
  else
    record[RECORD_EXPIRES] = now + life
    if action == ACTION_FINISH then
      record[RECORD_FINISHED] = 1
      record[RECORD_RECEIPTS] = ''
    end
  end

  local position = 1
  for i = first, last, CHARGE_SIZE do
    local n, rule, amount = steps[i], rules[steps[i + AT_RULE]], steps[i + AT_COST]
    local counter, verdict = counters[n], VERDICT_SKIPPED
    if position < #receipts then
      local at, cost, mark, refunded = unpackFields(RECEIPT, receipts, position)
      position = position + RECEIPT_SIZE
      if at ~= 0 then
        verdict = 0
        if action == ACTION_RENEW and rule.mode ~= MODE_REFUND then
          if rule.kind.renew and not rule.kind.renew(counter, rule, holder) then verdict = NEVER end
        elseif rule.mode == MODE_FORCE then
          verdict = take(n, rule, amount, holder, judge(counter, rule, amount))
        elseif rule.mode == MODE_REFUND and amount > 0 then
          rule.kind.refund(counter, rule, min(amount, cost), holder, at, cost, mark, refunded)
          changed[n] = true
        end
      end
    end
    report(i, verdict, counter, rule)
  end
  return found
end

-- Decides a series of equal steps one by one, and appends their outcomes to `steps`. The series
-- begins at position i, and `run` is its length.
local function splitRun(i, run)
  local at, charge = #steps + 1, i + 1
  for j = at, at + CHARGE_SIZE * (run - 1), CHARGE_SIZE do
    -- A denial changes nothing, so the step after a denial gets a copy of its outcome.
    local from = j > at and steps[j - CHARGE_SIZE] > VERDICT_CHARGED and j - CHARGE_SIZE or charge
    steps[j], steps[j + 1], steps[j + 2] = steps[from], steps[from + 1], steps[from + 2]
    if from == charge then decide(j, j) end
  end
end

-- pending lists the positions of the steps to apply here, and wanted is the set of their counters.
local pending, wanted = {}, {}
local position = 1
for _, slot in ipairs(slots) do
  local head = steps[position]
  local first, count = position + 1, head
  if head > RUN_MARK then
    count = 1
  elseif head < 0 then
    first, count = first + TICKET_SIZE, -head - 1
    wanted[steps[position + AT_RECORD]] = true
  end
  local following = first + CHARGE_SIZE * count
  if slot == 0 or reply[slot] == LEVEL_DEFERRED then
    pending[#pending + 1] = position
    for j = first, following - 1, CHARGE_SIZE do
      wanted[steps[j]] = true
    end
  end
  position = following
end

if guard then guard.addRecords(wanted) end
decodeCounters(wanted)
if guard then guard.rebuildLogs(counters, rules) end

for _, i in ipairs(pending) do
  local head = steps[i]
  if head > RUN_MARK then
    splitRun(i, head - RUN_MARK)
  elseif head >= 0 then
    decide(i + 1, i + CHARGE_SIZE * head)
  else
    -- A step with a ticket. Its head is -1 minus the number of charges, and becomes the status in
    -- which the ticket was found.
    local action, n = steps[i + AT_ACTION], steps[i + AT_RECORD]
    local life, holder = steps[i + AT_LIFE], steps[i + AT_HOLDER]
    local first, last = i + (TICKET_SIZE + 1), i + TICKET_SIZE + CHARGE_SIZE * (-head - 1)
    if action == ACTION_OPEN then
      local receipts = decide(first, last, holder)
      if receipts then
        counters[n] = {now + life, 0, receipts}
        changed[n] = true
      end
      steps[i] = TICKET_OPEN
    elseif action == ACTION_TRY then
      steps[i + AT_RECEIPTS] = decide(first, last, holder) or ''
      steps[i] = TICKET_OPEN
    elseif action == ACTION_UNDO then
      -- Undo finishes a temporary open record that holds the caller's receipts.
      local record = {now + 1, 0, steps[i + AT_RECEIPTS]}
      steps[i] = redeem(first, last, ACTION_FINISH, record, 0, holder)
    elseif action == ACTION_FINISH or action == ACTION_RENEW then
      steps[i] = redeem(first, last, action, counters[n], life, holder)
      changed[n] = changed[n] or steps[i] == TICKET_OPEN
    else
      error('unknown ticket action: ' .. action)
    end
  end
end

if guard then guard.noteChanges(counters, changed, rules, ruleOf) end
encodeCounters()
