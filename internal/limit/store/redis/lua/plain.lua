-- This file applies the plain steps: those without a ticket whose charges are all on ordinary token
-- buckets or fixed windows. It repeats a part of kinds/ in line, on the stored values, because
-- functions and tables are most of what a step costs there.
--
-- Any other step is deferred to steps.lua, and so is each later step that shares a counter with it.
-- Every counter thus sees its charges in order.

-- The input has TERMS_SIZE numbers for each rule. The first says how to apply the rule here, and is
-- a PLAIN constant or 0. The others lie at these offsets from it.
local TERMS_LIMIT <const> = 1
local TERMS_NUM <const> = 2
local TERMS_DEN <const> = 3
-- A calendar window has a period of 0. Its terms hold from TERMS_FROM until the window's end.
local TERMS_PERIOD <const> = 2
local TERMS_END <const> = 3
local TERMS_FROM <const> = 4
-- The terms of rule r begin at r × TERMS_SIZE + TERMS_BASE.
local TERMS_BASE <const> = INPUT_FIRST_GROUP + 1 - TERMS_SIZE

-- A bucket's level is kept here in units of 1/den. It must stay below this to be exact.
local PLAIN_BOUND <const> = 2 ^ 51

-- deferred lists the positions of the deferred steps, and isDeferred is the set of their counters.
-- Both are nil if no step is deferred.
local deferred, isDeferred

do
  -- levels keeps each bucket's level between the two passes, by its charge's offset in the step.
  local levels = {0}
  local i = 1
  while i <= stepsSize do
    local head = steps[i]
    local run, first, last, isPlain, admitted = 1, i + 1, i + CHARGE_SIZE * head, true, true
    if head > RUN_MARK then
      run, last = head - RUN_MARK, i + CHARGE_SIZE
    elseif head < 0 then
      first, last = first + TICKET_SIZE, i + TICKET_SIZE + CHARGE_SIZE * (-head - 1)
      isPlain = false
    end

    -- The first pass finds out whether the step is plain, and whether it is admitted.
    for j = first, last, CHARGE_SIZE do
      local n, terms = steps[j], steps[j + AT_RULE] * TERMS_SIZE + TERMS_BASE
      local how, value = input[terms], values[n]
      if how == 0 or not isPlain or isDeferred and isDeferred[n] then
        isPlain = false
        break
      elseif how == PLAIN_BUCKET then
        local level, den = 0, input[terms + TERMS_DEN]
        if value then
          local emptyAt, early, storedNum, storedDen = unpackFields(SHORT_BUCKET, value)
          if emptyAt > now then
            isPlain = storedDen == den and storedNum == input[terms + TERMS_NUM]
            if #value > SHORT_BUCKET_SIZE then
              local refunded
              emptyAt, refunded = unpackFields('<I7I7', value, SHORT_BUCKET_SIZE + 1)
              isPlain = isPlain and refunded < REFUND_WRAP
            end
            if emptyAt > now then level = (emptyAt - now) * storedNum - early end
          end
        end
        levels[j - i] = level
        local cost = steps[j + AT_COST]
        level = level + cost * run * den
        if level > input[terms + TERMS_LIMIT] * den then admitted = false end
        if level >= PLAIN_BOUND or cost == 0 then isPlain = false end
      else
        isPlain = run == 1 and (input[terms + TERMS_PERIOD] > 0
          or now >= input[terms + TERMS_FROM] and now < input[terms + TERMS_END])
        if how == PLAIN_WINDOW then
          local ends, used = 0, 0
          if value then ends, used = unpackFields(FIXED_WINDOW_FORM, value) end
          if ends <= now then used = 0 end
          if used + steps[j + AT_COST] > input[terms + TERMS_LIMIT] then admitted = false end
        end
      end
    end

    if not isPlain or run > 1 and not admitted then
      if not deferred then deferred, isDeferred = {}, {} end
      deferred[#deferred + 1] = i
      for j = first, last, CHARGE_SIZE do
        isDeferred[steps[j]] = true
      end
      if head < 0 then isDeferred[steps[i + AT_RECORD]] = true end
    else
      -- The second pass makes the charges, and reports.
      for j = first, last, CHARGE_SIZE do
        local n, terms = steps[j], steps[j + AT_RULE] * TERMS_SIZE + TERMS_BASE
        local how, limit, cost = input[terms], input[terms + TERMS_LIMIT], steps[j + AT_COST]
        local value, verdict = values[n], VERDICT_CHARGED
        if how == PLAIN_BUCKET then
          local level, num, den = levels[j - i], input[terms + TERMS_NUM], input[terms + TERMS_DEN]
          if admitted then
            level = level + cost * run * den
          else
            local over = level + (cost - limit) * den
            verdict = cost > limit and NEVER or over <= 0 and 0 or (over + -over % num) / num
          end
          local early = -level % num
          local span = (level + early) / num
          if admitted then
            local expires, refunded = 0, 0
            if value and #value > SHORT_BUCKET_SIZE then
              expires = unpackFields('<I7', value)
              refunded = unpackFields('<I7', value, SHORT_BUCKET_SIZE + NUMBER_SIZE + 1)
            end
            if expires > now then
              if expires < now + span then expires = now + span end
              values[n] = pack(LONG_BUCKET, expires, early, num, den, now + span, refunded)
            else
              expires = now + span
              values[n] = pack(SHORT_BUCKET, expires, early, num, den)
            end
            expiries[n] = expires
            if run > 1 then reply[i] = level end
          end
          reply[j + AT_REMAINING], reply[j + AT_RESET] = limit - (level + -level % den) / den, span
        else
          local ends, used = 0, 0
          if value then ends, used = unpackFields(FIXED_WINDOW_FORM, value) end
          if ends <= now then
            local period = input[terms + TERMS_PERIOD]
            ends, used = period > 0 and now - now % period + period or input[terms + TERMS_END], 0
          end
          local isCharged = admitted or how == PLAIN_FORCED_WINDOW
          if used + cost > limit then
            verdict = cost > limit and NEVER or ends - now
          elseif not isCharged then
            verdict = 0
          end
          if isCharged and cost > 0 then
            used = used + cost
            if used > MAX_USED then used = MAX_USED end
            values[n], expiries[n] = pack(FIXED_WINDOW_FORM, ends, used), ends
          end
          reply[j + AT_REMAINING], reply[j + AT_RESET] = limit - used, ends - now
        end
        reply[j] = verdict
      end
    end
    i = last + 1
  end
end
