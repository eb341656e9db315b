package redistier

import "github.com/redis/rueidis"

// scripts each answer with a list of texts. Where there are three keys, they are a
// generation, a value and a lock.
type scripts struct{ epoch, claim, renew, settle, forgo, remove, era, beat, ledger *rueidis.Lua }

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

		// After its first write, a script may pass maxmemory. So the value comes before the lock.
		settle: rueidis.NewLuaScript(outlast + `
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

		// forgo ends a lease whose value has no room. The older value goes, since it is outdated.
		forgo: rueidis.NewLuaScript(`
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

		// The channel is passed as a key, so that it goes to a primary. A bare PUBLISH goes to any address that a Cluster ever had.
		beat: rueidis.NewLuaScript(`
redis.call('PUBLISH', KEYS[1], '')
return {}`),

		// The mark is in the filter's own key, so that the two are lost together. The key gets its
		// whole size at once, while there is known to be room for it.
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
