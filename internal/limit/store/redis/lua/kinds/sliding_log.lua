-- A sliding log is a Redis list. Its first element is the total of the costs, and then comes an
-- entry (instant, cost) for each admission, oldest first.
local LOG_TOTAL <const> = '<I7'
local LOG_ENTRY <const> = '<I7I7'

-- A log is read in chunks that grow to this many entries, since most scans stop early.
local LARGEST_CHUNK <const> = 512

makers[KIND_SLIDING_LOG] = function()
  -- Calls stop(instant, cost) for each entry from the oldest on, until stop returns true. Returns
  -- the number of entries before the one at which it stopped.
  local function scan(log, stop)
    local seen, chunk = 0, 2
    while seen < log.size do
      for _, entry in ipairs(call('LRANGE', log.key, seen + 1, seen + chunk)) do
        if stop(unpackFields(LOG_ENTRY, entry)) then return seen end
        seen = seen + 1
      end
      chunk = min(chunk * 4, LARGEST_CHUNK)
    end
    return seen
  end

  local function readNewest(log)
    log.newestAt, log.newestCost = unpackFields(LOG_ENTRY, call('LINDEX', log.key, -1))
  end

  local function clear(log)
    call('UNLINK', log.key)
    log.size, log.total, log.newestAt = 0, 0, 0
  end

  kinds[KIND_SLIDING_LOG] = {
    -- Reads the log's size and total, and drops the entries that have expired.
    open = function(key, rule)
      local log = {key = key, size = max(call('LLEN', key) - 1, 0), total = 0, newestAt = 0}
      if log.size == 0 then return log end
      readNewest(log)
      if log.newestAt + rule.period <= now then
        clear(log)
        return log
      end
      log.total = unpackFields(LOG_TOTAL, call('LINDEX', key, 0))
      local expired = scan(log, function(at, cost)
        if at + rule.period > now then return true end
        log.total = log.total - cost
      end)
      if expired > 0 then
        call('LTRIM', key, expired, -1)
        call('LSET', key, 0, pack(LOG_TOTAL, log.total))
        log.size = log.size - expired
      end
      return log
    end,

    wait = function(log, rule, cost)
      local over = log.total + cost - rule.limit
      if over <= 0 then return 0 end
      if cost > rule.limit then return NEVER end
      -- The result is cached, so that a flood of equal denials reads the list only once.
      if log.over ~= over then
        log.over = over
        scan(log, function(at, entryCost)
          over = over - entryCost
          log.freeAt = at + rule.period
          return over <= 0
        end)
      end
      return log.freeAt - now
    end,

    take = function(log, rule, cost)
      cost = min(cost, MAX_USED - log.total)
      if cost == 0 then return 0, 0, 0 end
      local key, at = log.key, max(now, log.newestAt)
      log.total = log.total + cost
      log.over = nil
      if log.size == 0 then
        call('RPUSH', key, pack(LOG_TOTAL, log.total), pack(LOG_ENTRY, at, cost))
        log.size = 1
      else
        if at == log.newestAt or log.size >= MAX_LOG_ENTRIES then
          cost = cost + log.newestCost
          call('LSET', key, -1, pack(LOG_ENTRY, at, cost))
        else
          call('RPUSH', key, pack(LOG_ENTRY, at, cost))
          log.size = log.size + 1
        end
        call('LSET', key, 0, pack(LOG_TOTAL, log.total))
      end
      if at ~= log.newestAt then expireAt(key, at + rule.period) end
      log.newestAt, log.newestCost = at, cost
      return 0, at, 0
    end,

    -- Finds the charge's entry by binary search. The receipt's mark is the entry's instant.
    refund = function(log, _, amount, _, chargedAt, _, mark)
      if chargedAt == 0 then mark = log.newestAt end
      local key, low, high = log.key, 1, log.size
      while low <= high do
        local middle = math.floor((low + high) / 2)
        local entry = call('LINDEX', key, middle)
        local at, cost = unpackFields(LOG_ENTRY, entry)
        if at < mark then
          low = middle + 1
        elseif at > mark then
          high = middle - 1
        else
          log.total = log.total - min(amount, cost)
          log.over = nil
          if log.total == 0 then return clear(log) end
          if amount < cost then
            call('LSET', key, middle, pack(LOG_ENTRY, at, cost - amount))
          else
            call('LREM', key, -1, entry)
            log.size = log.size - 1
          end
          call('LSET', key, 0, pack(LOG_TOTAL, log.total))
          return readNewest(log)
        end
      end
    end,

    report = function(log, rule)
      return rule.limit - log.total, log.newestAt + rule.period - now
    end,
  }
end
