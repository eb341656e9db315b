-- This file extends the TTL of a hash that write.lua has just written, and sweeps the hash, if
-- either is due. It uses that file's `key` and `g`, `latest`, the latest expiry among the fields
-- written, and `count`, which is twice their number.
--
-- Not every server that Weir supports can expire the fields of a hash, so each hash has a
-- housekeeping field. It holds the time until which the key's TTL is good, the time of the next
-- sweep, and the sweep's cursor. Its name is longer than that of any counter's field.
local HOUSEKEEPING <const> = 'housekeeping:v1'

-- A sweep reads one page at each write, which costs far more than the write. So that the hashes do not
-- all do that at once, each pause is between once and twice as long as these say. SWEEP_PAUSE follows
-- a whole sweep, and PAGE_PAUSE a page in which nothing had expired.
local SWEEP_PAUSE <const> = 20e6
local PAGE_PAUSE <const> = 1e6

-- A small hash comes back whole from HSCAN, and unpack takes only so many values.
local MAX_DELETED_AT_ONCE <const> = 1000

local housekeeping = stored[g][STORED_HOUSEKEEPING]
local goodUntil, sweepAt = 0, 0
if housekeeping then goodUntil, sweepAt = unpackFields('<I7I7', housekeeping) end

if latest > goodUntil or now >= sweepAt then
  include 'expiry'

  -- Returns when a pause ends. The factors scatter the ends for nearby times and hashes.
  local function after(pause)
    return now + pause + pause / 1000 * ((now % 1000 * 919 + g * 729) % 1000)
  end

  -- Deletes the expired fields of one page of the hash, and returns the next cursor and their number.
  -- The page is larger than the number of fields that the batch has written, so sweeping keeps up with
  -- writing.
  local function sweep(cursor)
    local reply = call('HSCAN', key, cursor, 'COUNT', 32 + count)
    local items, expired = reply[2], {}
    for i = 1, #items, 2 do
      if items[i] ~= HOUSEKEEPING and unpackFields('<I7', items[i + 1]) + slack <= now then
        expired[#expired + 1] = items[i]
      end
    end
    for first = 1, #expired, MAX_DELETED_AT_ONCE do
      call('HDEL', key, unpack(expired, first, math.min(first + MAX_DELETED_AT_ONCE - 1, #expired)))
    end
    return reply[1], #expired
  end

  local cursor = housekeeping and string.sub(housekeeping, 2 * NUMBER_SIZE + 1) or '0'
  if latest > goodUntil then
    goodUntil = math.max(latest, now) + slack
    expireAt(key, goodUntil)
  end
  if not housekeeping then
    sweepAt = after(SWEEP_PAUSE)
  elseif now >= sweepAt then
    local deleted
    cursor, deleted = sweep(cursor)
    if cursor == '0' then
      sweepAt = after(SWEEP_PAUSE)
    elseif deleted == 0 then
      sweepAt = after(PAGE_PAUSE)
    end
  end
  call('HSET', key, HOUSEKEEPING, pack('<I7I7', goodUntil, sweepAt) .. cursor)
end
