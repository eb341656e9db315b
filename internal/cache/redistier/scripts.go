package redistier

import "github.com/redis/rueidis"

// scripts holds the tier's Lua scripts, each of which replies with a list of strings. A script that
// takes three keys gets a slot's generation, value and lock, in that order.
type scripts struct {
	// epoch returns a cache's epoch, the token that all of its values must match. It creates the
	// epoch if there is none, and extends its TTL.
	epoch *rueidis.Lua
	// claim returns a valid value. Failing that, it returns the key's generation token if the
	// caller may load and store a value, and otherwise nothing.
	claim *rueidis.Lua
	// renew extends the TTLs of the generation token and the lock of a load that is still running.
	renew *rueidis.Lua
	// complete stores a loaded value unless its key was deleted during the load, and releases the
	// lock.
	complete *rueidis.Lua
	// discard ends a load whose value does not fit in Redis. It deletes the older value, which is
	// outdated.
	discard *rueidis.Lua
	// remove deletes keys, and publishes a message that says so.
	remove *rueidis.Lua
	// era returns the random number that identifies a filter's bitmap. It creates the bitmap if
	// there is none.
	era *rueidis.Lua
	// heartbeat publishes a heartbeat on a connection's private channel.
	heartbeat *rueidis.Lua
	// ledger records the caches' memory use, as ledger.lua describes.
	ledger *rueidis.Lua
}

// outlast defines a Lua function that raises a key's TTL to at least the given milliseconds.
const outlast = `
local function outlast(key, ms)
  if redis.call('PTTL', key) < tonumber(ms) then redis.call('PEXPIRE', key, ms) end
end
`

func newScripts() scripts {
	return scripts{
		ledger: rueidis.NewLuaScript(ledgerSource),

		epoch: rueidis.NewLuaScript(`
local epoch = redis.call('GET', KEYS[1])
if not epoch then
  redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
elseif redis.call('PTTL', KEYS[1]) < ARGV[2] - 60000 then
  redis.call('PEXPIRE', KEYS[1], ARGV[2])
end
return {epoch or ARGV[1]}`),

		claim: rueidis.NewLuaScript(outlast + `
local epoch, seen, mode, token, life = unpack(ARGV)
local generation = redis.call('GET', KEYS[1])
local v = redis.call('HMGET', KEYS[2], 'generation', 'epoch', 'id', 'fresh', 'keep')
if generation and v[1] == generation and v[2] == epoch and v[3] ~= seen then
  return {v[3], redis.call('HGET', KEYS[2], 'data'), v[4], v[5], string.format('%.0f', redis.call('PTTL', KEYS[2]))}
end
if mode == 'look' then return {} end
if not generation then
  generation = token
  redis.call('SET', KEYS[1], generation, 'PX', life)
end
if mode == 'lock' then
  -- The lock of a load that began before a delete holds no one up.
  local lock = redis.call('GET', KEYS[3])
  -- Nor does anyone wait for a value that has just found no room.
  if lock ~= generation .. 'no room' then
    if lock and lock:sub(1, #generation) == generation then return {} end
    redis.call('SET', KEYS[3], generation .. token, 'PX', life)
  end
end
outlast(KEYS[1], life)
return {generation}`),

		renew: rueidis.NewLuaScript(outlast + `
local generation, token, life = unpack(ARGV)
if redis.call('GET', KEYS[1]) == generation then outlast(KEYS[1], life) end
if redis.call('GET', KEYS[3]) == generation .. token then redis.call('PEXPIRE', KEYS[3], life) end
return {}`),

		// Redis lets a script exceed maxmemory once it has made its first write. The value is
		// therefore stored before the lock is deleted, so that a full Redis can refuse it.
		complete: rueidis.NewLuaScript(outlast + `
local generation, token, epoch, id, data, fresh, keep = unpack(ARGV)
local current = redis.call('GET', KEYS[1]) == generation
if current and id then
  local stored = redis.pcall('HSET', KEYS[2], 'generation', generation, 'epoch', epoch, 'id', id, 'data', data, 'fresh', fresh, 'keep', keep)
  if type(stored) == 'number' then
    redis.call('PEXPIRE', KEYS[2], keep)
    outlast(KEYS[1], keep)
  end
end
if redis.call('GET', KEYS[3]) == generation .. token then redis.call('UNLINK', KEYS[3]) end
return current and {'current'} or {}`),

		discard: rueidis.NewLuaScript(`
local generation, token, life = unpack(ARGV)
if redis.call('GET', KEYS[1]) ~= generation then return {} end
redis.call('UNLINK', KEYS[2])
if redis.call('GET', KEYS[3]) == generation .. token then
  redis.call('SET', KEYS[3], generation .. 'no room', 'PX', life)
end
return {'current'}`),

		remove: rueidis.NewLuaScript(`
redis.call('UNLINK', unpack(KEYS))
redis.call('PUBLISH', ARGV[1], ARGV[2])
return {}`),

		// The channel is passed as a key, so that the script runs on a primary. A bare PUBLISH may
		// be sent to any address that a Cluster has ever had.
		heartbeat: rueidis.NewLuaScript(`
redis.call('PUBLISH', KEYS[1], '')
return {}`),

		// The bitmap's random mark is stored in the bitmap's own key, so that the two can only be
		// lost together. The key grows to its full size at once, while there is known to be room
		// for it.
		era: rueidis.NewLuaScript(`
local mark = redis.call('BITFIELD_RO', KEYS[1], 'GET', 'u48', 0)[1]
if mark == 0 then
  mark = tonumber(ARGV[1])
  redis.call('BITFIELD', KEYS[1], 'SET', 'u48', 0, ARGV[1], 'INCRBY', 'u1', ARGV[3], 0)
end
if redis.call('PTTL', KEYS[1]) < ARGV[2] - 60000 then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
return {string.format('%.0f', mark)}`),
	}
}
