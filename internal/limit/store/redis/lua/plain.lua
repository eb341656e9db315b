-- This file applies the plain steps, which plain.go describes. It works in line on the stored values,
-- because functions and tables are most of what a step costs in steps.lua. For each charge it reports
-- only the counter's level before the step, from which the node works out the outcome.
--
-- A step whose counters turn out to be in an unusual state is deferred to steps.lua, and so is each
-- later step that shares a counter with it. Every counter thus sees its charges in order.

-- A charge's terms begin with the capacity, and have these values at these offsets. A bucket has a
-- rate, and a window has a den of 0.
local TERMS_AMOUNT <const> = 1
local TERMS_DEN <const> = 2
local TERMS_NUM <const> = 3
-- A calendar window has a period of 0. Its terms hold from TERMS_FROM until TERMS_END.
local TERMS_PERIOD <const> = 3
local TERMS_FROM <const> = 4
local TERMS_END <const> = 5

-- isDeferred is the set of the deferred steps' counters, or nil if no step is deferred.
local isDeferred

do
  -- The terms at the position `terms` are kept in these variables. `ends` is false for a bucket. For a
  -- window it is when the window ends, or 0 if its terms do not hold now.
  local terms, capacity, amount, den, num, ends
  local i, stop = input[INPUT_FIRST_STEP], input[INPUT_FIRST_GROUP]
  while i < stop do
    local count, run = input[i], 1
    if count > RUN_MARK then count, run = 1, count - RUN_MARK end
    local first, last = i + 1, i + 2 * count

    -- The first pass finds the levels, and how many steps of the run fit.
    local isPlain, admitted, slot = true, run, replySize
    for j = first, last, 2 do
      local n = input[j]
      if input[j + 1] ~= terms then
        include 'terms'
      end
      local value, level = values[n], 0
      if not value then
        if ends == 0 then isPlain = false end
      elseif ends then
        local expires, used = unpackFields(FIXED_WINDOW_FORM, value)
        if expires > now then level = used end
        if ends == 0 or expires > now and expires ~= ends then isPlain = false end
      else
        local emptyAt, early, storedNum, storedDen = unpackFields(SHORT_BUCKET, value)
        if emptyAt > now then
          if storedNum ~= num or storedDen ~= den then isPlain = false end
          if #value > SHORT_BUCKET_SIZE then
            local refunded
            emptyAt, refunded = unpackFields('<I7I7', value, SHORT_BUCKET_SIZE + 1)
            if refunded >= REFUND_WRAP then isPlain = false end
            if emptyAt <= now then emptyAt, early = now, 0 end
          end
          level = (emptyAt - now) * num - early
        end
      end
      slot = slot + 1
      reply[slot] = level
      local wanted = level + amount * run
      if wanted > capacity then
        if wanted > PLAIN_BOUND then
          isPlain = false
        elseif run > 1 and level < capacity then
          admitted = (capacity - level - (capacity - level) % amount) / amount
        else
          admitted = 0
        end
      end
      if isDeferred and isDeferred[n] then isPlain = false end
    end

    if not isPlain then
      isDeferred = isDeferred or {}
      for j = first, last, 2 do
        isDeferred[input[j]] = true
      end
      for deferred = replySize + 1, slot do
        reply[deferred] = LEVEL_DEFERRED
      end
    elseif admitted > 0 then
      -- The second pass makes the charges.
      for j = first, last, 2 do
        local n = input[j]
        if count > 1 and input[j + 1] ~= terms then
          include 'terms'
        end
        replySize = replySize + 1
        local level = reply[replySize] + amount * admitted
        if ends then
          values[n], expiries[n] = pack(FIXED_WINDOW_FORM, ends, level), ends
        else
          local value, early = values[n], -level % num
          local emptyAt = now + (level + early) / num
          local expires = value and #value > SHORT_BUCKET_SIZE and unpackFields('<I7', value)
          if expires and expires > now then
            local refunded = unpackFields('<I7', value, SHORT_BUCKET_SIZE + NUMBER_SIZE + 1)
            if expires < emptyAt then expires = emptyAt end
            values[n], expiries[n] = pack(LONG_BUCKET, expires, early, num, den, emptyAt, refunded), expires
          else
            values[n], expiries[n] = pack(SHORT_BUCKET, emptyAt, early, num, den), emptyAt
          end
        end
      end
    end
    replySize = slot
    i = last + 1
  end
end
