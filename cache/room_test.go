package cache_test

import (
	"context"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/weirhq/weir/cache"
	"github.com/weirhq/weir/cache/rediscache"
	"github.com/weirhq/weir/internal/testenv"
)

const mebibyte = 1 << 20

func infoOf(t *testing.T, server *testenv.Redis, name string) int {
	found := regexp.MustCompile(`\n` + name + `:(\d+)`).FindStringSubmatch(server.Text(t, "INFO"))
	n, _ := strconv.Atoi(found[1])
	return n
}

// storedIn is what the servers' keys take, which leaves out the buffers of their connections.
func storedIn(t *testing.T, servers ...*testenv.Redis) (bytes int) {
	const sum = `
local bytes = 0
for _, key in ipairs(redis.call('KEYS', '*cache*')) do
  bytes = bytes + (redis.call('MEMORY', 'USAGE', key, 'SAMPLES', 0) or 0)
end
return bytes`
	for _, server := range servers {
		n, err := server.Do(t, "EVAL", sum, "0").AsInt64()
		testenv.Equal(t, "measuring", err, nil)
		bytes += int(n)
	}
	return bytes
}

// flood reads that many new keys through all the nodes at once.
func (o *origin) flood(nodes []node, prefix string, count, size int) {
	value := strings.Repeat("x", size)
	var readers sync.WaitGroup
	for first, n := range nodes {
		readers.Go(func() {
			for i := first; i < count; i += len(nodes) {
				key := prefix + strconv.Itoa(i)
				o.values.Store(key, value)
				testenv.Equal(n.t, "the size of "+key, len(n.get(key)), size)
			}
		})
	}
	readers.Wait()
}

// awaitSharing waits until a new value that one node loads reaches another through Redis.
func (o *origin) awaitSharing(from, to node, size int) (key string) {
	tries := 0
	testenv.Eventually(from.t, "a value to be shared", func() bool {
		tries++
		key = "shared" + strconv.Itoa(tries)
		o.values.Store(key, strings.Repeat("s", size))
		from.get(key)
		loads := o.loads.Load()
		to.get(key)
		return o.loads.Load() == loads
	})
	return key
}

func TestAFloodStaysWithinItsRoomInRedis(t *testing.T) {
	t.Parallel()
	one := func(settings ...string) func(*testing.T) (string, []*testenv.Redis) {
		return func(t *testing.T) (string, []*testenv.Redis) {
			server := testenv.StartRedis(t, settings...)
			return server.URL(), []*testenv.Redis{server}
		}
	}
	withoutInfo := func(t *testing.T) (string, []*testenv.Redis) {
		server, url := startRedisWithACL(t)
		server.Do(t, "ACL", "SETUSER", "app", "-info")
		return url, []*testenv.Redis{server}
	}
	cluster := func(t *testing.T) (string, []*testenv.Redis) {
		d := testenv.StartCluster(t, false)
		for _, server := range d.Primaries {
			server.Do(t, "CONFIG", "SET", "maxmemory", "20mb")
		}
		return d.URL, d.Primaries
	}
	for name, c := range map[string]struct {
		start             func(*testing.T) (string, []*testenv.Redis)
		count, size, room int
	}{
		"noeviction":   {one("--maxmemory", "20mb"), 120, 200_000, 2 * mebibyte},
		"allkeys-lru":  {one("--maxmemory", "20mb", "--maxmemory-policy", "allkeys-lru"), 120, 200_000, 2 * mebibyte},
		"small values": {one("--maxmemory", "10mb"), 3000, 70, mebibyte},
		"no maxmemory": {one(), 80, 1_000_000, 64 * mebibyte},
		"no INFO":      {withoutInfo, 60, 200_000, 8 * mebibyte},
		"cluster":      {cluster, 60, 200_000, 2 * mebibyte},
	} {
		t.Run(name, func(t *testing.T) {
			url, servers := c.start(t)
			o := &origin{}
			nodes := o.fleet(t, url, 3)
			o.flood(nodes, "a", c.count, c.size)
			key := o.awaitSharing(nodes[0], nodes[1], c.size)
			o.flood(nodes, "b", c.count/4, c.size)
			// The generation of a value that found no room lapses by itself.
			testenv.Eventually(t, "the keys to fit", func() bool { return storedIn(t, servers...) <= c.room })
			for _, server := range servers {
				testenv.Equal(t, "evicted keys", infoOf(t, server, "evicted_keys"), 0)
			}

			for value, remove := range map[string]func() error{
				"deleted": func() error { return nodes[2].Delete(t.Context(), key) },
				"cleared": func() error { return nodes[2].Clear(t.Context()) },
			} {
				o.values.Store(key, value)
				testenv.Equal(t, "removing", remove(), nil)
				nodes[0].await(key, value)
				nodes[1].await(key, value)
			}
		})
	}
}

func TestAnIdleCacheGivesWayAsRedisFills(t *testing.T) {
	t.Parallel()
	server, o := testenv.StartRedis(t, "--maxmemory", "40mb"), &origin{}
	nodes := o.fleet(t, server.URL(), 2)
	o.flood(nodes, "a", 20, 100_000)
	testenv.Equal(t, "whether values are stored", storedIn(t, server) > mebibyte, true)
	for i := 0; infoOf(t, server, "used_memory")-storedIn(t, server) < 31*mebibyte; i++ {
		server.Do(t, "SETRANGE", "counters"+strconv.Itoa(i), "900000", "x")
	}
	testenv.Eventually(t, "the cache to give way", func() bool { return storedIn(t, server) < 50_000 })

	o.flood(nodes, "b", 20, 100_000)
	testenv.Equal(t, "whether values are stored meanwhile", storedIn(t, server) > 50_000, false)
	o.values.Store("b0", "new")
	testenv.Equal(t, "deleting", nodes[1].Delete(t.Context(), "b0"), nil)
	nodes[0].await("b0", "new")

	server.Do(t, "CONFIG", "SET", "maxmemory", "400mb")
	o.awaitSharing(nodes[0], nodes[1], 100_000)
}

func TestNodesDoNotQueueForAValueThatHasNoRoom(t *testing.T) {
	t.Parallel()
	server, o := testenv.StartRedis(t, "--maxmemory", "20mb"), &origin{}
	o.values.Store("large", strings.Repeat("x", mebibyte))
	nodes := o.fleet(t, server.URL(), 3)
	nodes[0].get("large")
	testenv.Equal(t, "whether it is stored", storedIn(t, server) > mebibyte, false)

	server.Do(t, "EVAL", "for _, key in ipairs(redis.call('KEYS', '*:[gl]')) do redis.call('PERSIST', key) end", "0")
	release := o.hold()
	var readers sync.WaitGroup
	defer readers.Wait()
	defer release()
	for _, n := range nodes[1:] {
		readers.Go(func() { n.get("large") })
	}
	testenv.Eventually(t, "both to load at once", func() bool { return o.loads.Load() == 3 })
}

func TestADedicatedRedisMayBeFilled(t *testing.T) {
	t.Parallel()
	server, o := testenv.StartRedis(t, "--maxmemory", "20mb"), &origin{}
	shared, err := rediscache.Open(rediscache.Options{URL: server.URL(), Timeout: patient, Dedicated: true})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(shared.Close)
	o.flood([]node{o.cache(t, cache.Options[string]{Shared: shared})}, "a", 50, 200_000)
	testenv.Equal(t, "whether all values are stored", storedIn(t, server) > 50*200_000, true)
}

func TestAFilterWaitsForRoomAndPassesEverythingMeanwhile(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t, "--maxmemory", "6mb")
	list := func(_ context.Context, add func(string)) error {
		add("listed")
		return nil
	}
	filter, err := cache.NewFilter(cache.FilterOptions{Name: "ids", Shared: connect(t, server.URL(), patient), List: list})
	if err != nil {
		t.Fatal(err)
	}
	defer filter.Close()
	testenv.Equal(t, "adding", filter.Add(t.Context(), "added"), nil)
	testenv.Equal(t, "whether it takes room", storedIn(t, server) > 50_000, false)
	testenv.Equal(t, "an absent id passes", filter.MayHave(t.Context(), "absent"), true)

	server.Do(t, "CONFIG", "SET", "maxmemory", "60mb")
	testenv.Eventually(t, "the filter to refuse an id", func() bool { return !filter.MayHave(t.Context(), "absent") })
	testenv.Equal(t, "the added id passes", filter.MayHave(t.Context(), "added"), true)
}
