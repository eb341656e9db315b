-- store.Mode, store.TicketAction and store.TicketStatus.
local ENFORCE, PARTIAL, PEEK, FORCE, REFUND, RESET = 0, 2, 3, 4, 5, 6
local OPEN, FINISH, RENEW, TRY, UNDO = 1, 2, 3, 4, 5
local FOUND_OPEN, FOUND_FINISHED, FOUND_GONE = 0, 1, 2
-- A charge's verdict is a wait, NEVER, SKIPPED, or CHARGED less its delay.
local SKIPPED, CHARGED = -2, -3
local RUN_MARK = 2 ^ 24

local onlyCounting = true
for _, rule in ipairs(rules) do
  rule.plain = rule.kind == 1 and rule.mode == ENFORCE and rule.floor == 0 and rule.spare == 0 and not rule.otherwise and min(rule.limit, rule.ceiling)
  onlyCounting = onlyCounting and rule.kind == 3 and rule.mode == FORCE and rule.floor == 0 and not (rule.closed or rule.otherwise or rule.edges)
  if not kinds[rule.kind] then makers[rule.kind]() end
  rule.kind = kinds[rule.kind]
  local edges = rule.edges
  if edges then
    -- Only the node knows time zones. If the edges that it sent miss this
    -- clock, it gets the time alone, and tries again.
    if now < edges[1] or now >= edges[#edges] then return cmsgpack.pack({now}) end
    for i = #edges, 2, -1 do
      if edges[i] > now then rule.calendarEnd = edges[i] end
    end
  end
end

-- The reply is the steps, with the three numbers of each charge overwritten by
-- its verdict, remaining and reset, and then the time. A run that a token bucket
-- admits whole has its last step's numbers, after the level in 1/den. Any other
-- run has -1 there, and each of its steps' numbers after the time.
local reply = steps

local function judge(counter, rule, cost)
  if rule.closed then return NEVER end
  return rule.kind.wait(counter, rule, cost + rule.floor)
end

local function report(i, verdict, counter, rule)
  if rule.closed or verdict == SKIPPED then
    reply[i], reply[i + 1], reply[i + 2] = verdict, 0, 0
  else
    reply[i], reply[i + 1], reply[i + 2] = verdict, rule.kind.report(counter, rule, verdict)
  end
end

-- Returns the verdict, and a receipt's mark and refunded.
local function take(n, rule, cost, holder, wait)
  if cost == 0 or rule.closed then return wait == 0 and CHARGED or wait, 0, 0 end
  local delay, mark, refunded = rule.kind.take(counters[n], rule, cost, holder)
  changed[n] = true
  return wait == 0 and CHARGED - delay or wait, mark, refunded
end

local verdicts = {}

-- Decides the charges at first..last, and returns their receipts if there is a
-- holder and they were admitted.
local function decide(first, last, holder)
  local admitted = true
  for i = first, last, 3 do
    local rule, verdict = rules[steps[i + 1]], 0
    if rule.otherwise and verdicts[i - 3 - first] == 0 then
      verdict = SKIPPED
    elseif rule.mode < FORCE then
      if rule.mode == PARTIAL and not rule.closed then
        steps[i + 2] = min(steps[i + 2], max(rule.kind.report(counters[steps[i]], rule), 1))
      end
      verdict = judge(counters[steps[i]], rule, steps[i + 2])
      if verdict ~= 0 and rule.mode == ENFORCE and not (i + 3 <= last and rules[steps[i + 4]].otherwise) then
        admitted = false
      end
    end
    verdicts[i - first] = verdict
  end

  local receipts = admitted and holder and ''
  for i = first, last, 3 do
    local n, rule, cost = steps[i], rules[steps[i + 1]], steps[i + 2]
    local counter, mode, verdict = counters[n], rule.mode, verdicts[i - first]
    local mark, refunded
    if verdict == 0 then
      if mode == FORCE then
        verdict, mark, refunded = take(n, rule, cost, holder or 0, judge(counter, rule, cost))
      elseif mode == REFUND then
        if cost > 0 then rule.kind.refund(counter, rule, cost, holder or 0, 0) end
        changed[n] = true
      elseif mode == RESET then
        if admitted then counter = forget(n) end
      elseif admitted and mode ~= PEEK then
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

local function redeem(first, last, action, record, life, holder)
  local found, receipts = FOUND_OPEN, record[3]
  if record[1] <= now then
    found, receipts = FOUND_GONE, ''
  elseif record[2] ~= 0 then
    found = FOUND_FINISHED
  elseif action == FINISH then
    record[1], record[2], record[3] = now + life, 1, ''
  else
    record[1] = now + life
  end

  local position = 1
  for i = first, last, 3 do
    local n, rule, amount = steps[i], rules[steps[i + 1]], steps[i + 2]
    local counter, verdict = counters[n], SKIPPED
    if position < #receipts then
      local at, cost, mark, refunded = unpackFields(RECEIPT, receipts, position)
      position = position + RECEIPT_SIZE
      if at ~= 0 then
        verdict = 0
        if action == RENEW and rule.mode ~= REFUND then
          if rule.kind.renew and not rule.kind.renew(counter, rule, holder) then verdict = NEVER end
        elseif rule.mode == FORCE then
          verdict = take(n, rule, amount, holder, judge(counter, rule, amount))
        elseif rule.mode == REFUND and amount > 0 then
          rule.kind.refund(counter, rule, min(amount, cost), holder, at, cost, mark, refunded)
          changed[n] = true
        end
      end
    end
    report(i, verdict, counter, rule)
  end
  return found
end

local function splitRun(i, run)
  local at = #reply + 1
  for j = at, at + 3 * (run - 1), 3 do
    -- A denial changes nothing, so the next step gets the same.
    local from = j > at and reply[j - 3] > CHARGED and j - 3 or i + 1
    reply[j], reply[j + 1], reply[j + 2] = reply[from], reply[from + 1], reply[from + 2]
    if from == i + 1 then decide(j, j) end
  end
  reply[i] = -1
end

readCounters()

local refusal, closeGuard
if guard then refusal, closeGuard = openGuard() end
if refusal then return cmsgpack.pack({now, refusal}) end

local i, size = 1, #steps
reply[size + 1] = now
while i <= size do
  local charges = steps[i]
  if onlyCounting then
    -- A batch of Envoy's charges: forced, on fixed windows, and with no ticket.
    for j = i + 1, i + 3 * charges, 3 do
      local n, rule, cost = steps[j], rules[steps[j + 1]], steps[j + 2]
      local w, limit = counters[n], rule.limit
      local ends, used = w[1] > 0 and w[1] or now - now % rule.period + rule.period, w[2] + cost
      reply[j] = used <= limit and CHARGED or cost > limit and NEVER or ends - now
      if used > MAX_USED then used = MAX_USED end
      if cost > 0 then w[1], w[2], changed[n] = ends, used, true end
      reply[j + 1], reply[j + 2] = limit - used, ends - now
    end
    i = i + 3 * charges + 1
  elseif charges >= 0 then
    -- The twin of Rule.Spend, in line because calls are most of what a step costs.
    local run, last, hasRoom = 1, i + 3 * charges, true
    if charges > RUN_MARK then run, last = charges - RUN_MARK, i + 3 end
    for j = i + 1, last, 3 do
      local b, rule, cost = counters[steps[j]], rules[steps[j + 1]], steps[j + 2] * run
      local plain, den = rule.plain, rule.den
      hasRoom = plain and b[1] + cost < plain and cost > 0 and b[8] < 2 ^ 51 and (b[1] + cost) * den < 2 ^ 51 and (b[7] == 0 or b[3] == rule.num and b[4] == den)
      if not hasRoom then break end
    end
    if hasRoom then
      for j = i + 1, last, 3 do
        local n, rule = steps[j], rules[steps[j + 1]]
        local b, num, den = counters[n], rule.num, rule.den
        local whole, part = b[1] + steps[j + 2] * run, b[2]
        local sum = whole * den + part
        local early = -sum % num
        local span = (sum + early) / num
        b[1], b[3], b[4], b[5], b[6], changed[n] = whole, num, den, now + span, early, true
        if b[7] < now + span then b[7] = now + span end
        reply[j], reply[j + 1], reply[j + 2] = CHARGED, rule.limit - whole - (part > 0 and 1 or 0), span
        if run > 1 then reply[i] = sum end
      end
    elseif run > 1 then
      splitRun(i, run)
    else
      decide(i + 1, last)
    end
    i = last + 1
  else
    local action, n, life, holder = steps[i + 1], steps[i + 2], steps[i + 3], steps[i + 4]
    local first, last = i + 5, i + 4 + 3 * (-charges - 1)
    if action == OPEN then
      local receipts = decide(first, last, holder)
      if receipts then counters[n], changed[n] = {now + life, 0, receipts}, true end
      reply[i] = FOUND_OPEN
    elseif action == TRY then
      reply[i], reply[i + 3] = FOUND_OPEN, decide(first, last, holder) or ''
    elseif action == UNDO then
      reply[i] = redeem(first, last, FINISH, {now + 1, 0, life}, 0, holder)
    else
      reply[i] = redeem(first, last, action, counters[n], life, holder)
      changed[n] = changed[n] or reply[i] == FOUND_OPEN
    end
    i = last + 1
  end
end

writeCounters(closeGuard and closeGuard(reply))
return cmsgpack.pack(reply)
