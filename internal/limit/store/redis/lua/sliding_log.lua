-- A sliding log is a Redis list: the total, then an (instant, cost) entry for
-- each admission, oldest first.
makers[5] = function()
  local TOTAL, ENTRY, MAX_ENTRIES = '<I7', '<I7I7', 10000

  -- Calls stop(instant, cost) from the oldest entry on, until it returns true,
  -- and returns how many entries came before that one.
  local function scan(log, stop)
    local seen, chunk = 0, 2
    while seen < log.size do
      for _, entry in ipairs(call('LRANGE', log.key, seen + 1, seen + chunk)) do
        if stop(unpackFields(ENTRY, entry)) then return seen end
        seen = seen + 1
      end
      chunk = min(chunk * 4, 512)
    end
    return seen
  end

  local function readNewest(log)
    log.newestAt, log.newestCost = unpackFields(ENTRY, call('LINDEX', log.key, -1))
  end

  local function clear(log)
    call('UNLINK', log.key)
    log.size, log.total, log.newestAt = 0, 0, 0
  end

  kinds[5] = {
    open = function(key, rule)
      local log = {key = key, size = max(call('LLEN', key) - 1, 0), total = 0, newestAt = 0}
      if log.size == 0 then return log end
      readNewest(log)
      if log.newestAt + rule.period <= now then
        clear(log)
        return log
      end
      log.total = unpackFields(TOTAL, call('LINDEX', key, 0))
      local expired = scan(log, function(at, cost)
        if at + rule.period > now then return true end
        log.total = log.total - cost
      end)
      if expired > 0 then
        call('LTRIM', key, expired, -1)
        call('LSET', key, 0, pack(TOTAL, log.total))
        log.size = log.size - expired
      end
      return log
    end,

    wait = function(log, rule, cost)
      local over = log.total + cost - rule.limit
      if over <= 0 then return 0 end
      if cost > rule.limit then return NEVER end
      -- A flood of like denials reads the list once.
      if log.over ~= over then
        log.over = over
        scan(log, function(at, entryCost)
          over, log.freeAt = over - entryCost, at + rule.period
          return over <= 0
        end)
      end
      return log.freeAt - now
    end,

    take = function(log, rule, cost)
      cost = min(cost, MAX_USED - log.total)
      if cost == 0 then return 0, 0, 0 end
      local key, at = log.key, max(now, log.newestAt)
      log.total, log.over = log.total + cost, nil
      if log.size == 0 then
        call('RPUSH', key, pack(TOTAL, log.total), pack(ENTRY, at, cost))
        log.size = 1
      else
        if at == log.newestAt or log.size >= MAX_ENTRIES then
          cost = cost + log.newestCost
          call('LSET', key, -1, pack(ENTRY, at, cost))
        else
          call('RPUSH', key, pack(ENTRY, at, cost))
          log.size = log.size + 1
        end
        call('LSET', key, 0, pack(TOTAL, log.total))
      end
      if at ~= log.newestAt then expireAt(key, at + rule.period) end
      log.newestAt, log.newestCost = at, cost
      return 0, at, 0
    end,

    refund = function(log, _, amount, _, chargedAt, _, mark)
      if chargedAt == 0 then mark = log.newestAt end
      local key, low, high = log.key, 1, log.size
      while low <= high do
        local middle = math.floor((low + high) / 2)
        local entry = call('LINDEX', key, middle)
        local at, cost = unpackFields(ENTRY, entry)
        if at < mark then
          low = middle + 1
        elseif at > mark then
          high = middle - 1
        else
          log.total, log.over = log.total - min(amount, cost), nil
          if log.total == 0 then return clear(log) end
          if amount < cost then
            call('LSET', key, middle, pack(ENTRY, at, cost - amount))
          else
            call('LREM', key, -1, entry)
            log.size = log.size - 1
          end
          call('LSET', key, 0, pack(TOTAL, log.total))
          return readNewest(log)
        end
      end
    end,

    report = function(log, rule)
      return rule.limit - log.total, log.newestAt + rule.period - now
    end,
  }
end
