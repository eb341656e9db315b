-- A concurrency limit's permits are a sorted set of holders, scored by when each permit lapses.
makers[KIND_CONCURRENCY] = function()
  -- Returns when the permit of that rank lapses. Rank 0 is the first to lapse, and -1 the last.
  local function lapsesAt(permits, rank)
    return tonumber(call('ZRANGE', permits.key, rank, rank, 'WITHSCORES')[2])
  end

  local function take(permits, rule, _, holder)
    local added = call('ZADD', permits.key, digits(now + rule.period), digits(holder))
    permits.held = permits.held + added
    expireAt(permits.key, lapsesAt(permits, -1))
    return 0, 0, 0
  end

  kinds[KIND_CONCURRENCY] = {
    take = take,

    open = function(key)
      -- Count before removing: after any write, even one that changes nothing, a full Redis lets
      -- the rest of the script use more memory.
      if call('ZCOUNT', key, 0, digits(now)) > 0 then
        call('ZREMRANGEBYSCORE', key, 0, digits(now))
      end
      return {key = key, held = call('ZCARD', key)}
    end,

    wait = function(permits, rule, cost)
      local over = permits.held + cost - rule.limit
      if over <= 0 then return 0 end
      if cost > rule.limit then return NEVER end
      return lapsesAt(permits, over - 1) - now
    end,

    refund = function(permits, _, _, holder)
      permits.held = permits.held - call('ZREM', permits.key, digits(holder))
    end,

    renew = function(permits, rule, holder)
      return call('ZSCORE', permits.key, digits(holder)) and take(permits, rule, 1, holder)
    end,

    report = function(permits, rule)
      return rule.limit - permits.held, permits.held > 0 and lapsesAt(permits, -1) - now or 0
    end,
  }
end
