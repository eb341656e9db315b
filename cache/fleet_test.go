package cache_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/weirhq/weir/cache"
	"github.com/weirhq/weir/cache/rediscache"
	"github.com/weirhq/weir/internal/testenv"
)

// startRedisWithACL gives the URL of a user with the rules that the docs give.
func startRedisWithACL(t *testing.T) (*testenv.Redis, string) {
	page, _ := os.ReadFile("../docs/go/cache.md")
	redis := testenv.StartRedis(t)
	redis.Do(t, append([]string{"ACL", "SETUSER", "app", "on", ">secret"}, strings.Fields(string(regexp.MustCompile(`(?m)^~weir.*`).Find(page)))...)...)
	return redis, "redis://app:secret@" + redis.Address
}

func TestAFleetLoadsOnceAndDeletesEverywhere(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T) string{
		"primary":  func(t *testing.T) string { _, url := startRedisWithACL(t); return url },
		"sentinel": func(t *testing.T) string { return testenv.StartSentinel(t).URL },
		"cluster":  func(t *testing.T) string { return testenv.StartCluster(t, false).URL },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const key = "a {b} \x00\n\xff"
			o := &origin{}
			o.values.Store(key, "old")
			nodes, release := o.fleet(t, start(t), 3), o.hold()
			var readers sync.WaitGroup
			for i := range 1000 {
				readers.Go(func() { testenv.Equal(t, "a read", nodes[i%3].get(key), "old") })
			}
			time.Sleep(3 * time.Second) // longer than a lock lasts unless it is renewed
			release()
			readers.Wait()
			testenv.Equal(t, "loads", o.loads.Load(), 1)

			for _, remove := range []func() error{func() error { return nodes[0].Delete(t.Context(), key, "other") }, func() error { return nodes[0].Clear(t.Context()) }} {
				value := "after " + strconv.Itoa(int(o.loads.Load()))
				o.values.Store(key, value)
				testenv.Equal(t, "deleting", remove(), nil)
				testenv.Equal(t, "the writer's own read", nodes[0].get(key), value)
				nodes[1].await(key, value)
				nodes[2].await(key, value)
			}
			testenv.Equal(t, "loads", o.loads.Load(), 3)
		})
	}
}

func TestASlowLoadCannotUndoAnotherNodesDelete(t *testing.T) {
	t.Parallel()
	redis, o := testenv.StartRedis(t), &origin{}
	nodes := o.fleet(t, redis.URL(), 3)
	for key, remove := range map[string]func(string) error{
		"deleted": func(key string) error { return nodes[1].Delete(t.Context(), key) }, "cleared": func(string) error { return nodes[1].Clear(t.Context()) },
	} {
		o.values.Store(key, "old")
		release, slow, before := o.hold(), make(chan string), o.loads.Load()
		go func() { slow <- nodes[0].get(key) }()
		testenv.Eventually(t, "the read", func() bool { return o.loads.Load() > before })
		o.values.Store(key, "new")
		testenv.Equal(t, "removing", remove(key), nil)
		release()
		testenv.Equal(t, "the slow read", <-slow, "old")
		testenv.Equal(t, "the writer", nodes[1].get(key), "new")
		nodes[0].await(key, "new")
		nodes[2].await(key, "new")
	}
	keys, _ := redis.Do(t, "KEYS", "*").AsStrSlice()
	for _, key := range keys {
		if ttl, _ := redis.Do(t, "PTTL", key).AsInt64(); ttl == -1 || strings.Contains(key, "deleted") {
			t.Errorf("the key %s has the TTL %d", key, ttl)
		}
	}
}

func TestALockLapsesWithItsHolder(t *testing.T) {
	t.Parallel()
	redis, o := testenv.StartRedis(t), &origin{}
	o.values.Store("k", "v")
	gate := testenv.Gate(t, redis.Address)
	holder, other := o.cache(t, cache.Options[string]{Shared: connect(t, "redis://"+gate.Address(), 2*time.Second)}), o.fleet(t, redis.URL(), 1)[0]
	defer o.hold()()
	go holder.get("k")
	testenv.Eventually(t, "the first load", func() bool { return o.loads.Load() == 1 })
	gate.Cut()
	defer gate.Heal()
	o.afterRead.Store(nil)
	testenv.Equal(t, "the other's read", other.get("k"), "v")
}

func TestReadsGoOnWithoutRedis(t *testing.T) {
	t.Parallel()
	for name, signal := range map[string]os.Signal{"killed": os.Kill, "paused": syscall.SIGSTOP} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			redis, o := testenv.StartRedis(t), &origin{}
			o.values.Store("k", "old")
			shared := connect(t, redis.URL(), time.Second)
			c := o.cache(t, cache.Options[string]{Shared: shared})
			c.get("k")
			redis.Signal(signal)
			o.values.Store("k", "new")
			for i := range 200 {
				o.values.Store(strconv.Itoa(i), "v")
				testenv.Equal(t, "a miss", c.get(strconv.Itoa(i)), "v")
			}
			testenv.Eventually(t, "the outage to show", shared.down.Load)
			testenv.Equal(t, "a hit", c.get("k"), "old")
			redis.Restart(t)
			c.await("k", "new")
		})
	}
}

func TestANodeThatWasCutOffForgetsAndAFailedDeleteOutlastsARestart(t *testing.T) {
	t.Parallel()
	redis, o := testenv.StartRedis(t), &origin{}
	o.values.Store("theirs", "old")
	o.values.Store("mine\n", "old")
	gate, other := testenv.Gate(t, redis.Address), o.fleet(t, redis.URL(), 1)[0]
	shared, journal := connect(t, "redis://"+gate.Address(), time.Second), filepath.Join(t.TempDir(), "owed")
	reader, writer := o.cache(t, cache.Options[string]{Shared: shared}), o.cache(t, cache.Options[string]{Shared: shared, Journal: journal})
	reader.get("theirs")
	other.get("mine\n")
	gate.Cut()
	testenv.Eventually(t, "the partition to show", shared.down.Load)

	o.values.Store("theirs", "new")
	testenv.Equal(t, "the other's delete", other.Delete(t.Context(), "theirs"), nil)
	testenv.Equal(t, "a read while cut off", reader.get("theirs"), "old")
	o.values.Store("mine\n", "new")
	if err := writer.Delete(t.Context(), "mine\n"); err == nil {
		t.Fatal("a delete succeeded while cut off")
	}
	testenv.Equal(t, "the writer's own read", writer.get("mine\n"), "new")
	writer.Close()

	gate.Heal()
	reader.await("theirs", "new")
	testenv.Equal(t, "until the writer is back", other.get("mine\n"), "old")
	o.cache(t, cache.Options[string]{Shared: connect(t, redis.URL(), patient), Journal: journal})
	other.await("mine\n", "new")
	testenv.Eventually(t, "the journal to go", func() bool { _, err := os.Stat(journal); return os.IsNotExist(err) })
}

func TestAFullRedisStopsNoReadAndNoDelete(t *testing.T) {
	t.Parallel()
	redis, o := testenv.StartRedis(t), &origin{}
	o.values.Store("k", "old")
	o.values.Store("j", "v")
	nodes := o.fleet(t, redis.URL(), 2)
	nodes[1].get("k")
	redis.Do(t, "CONFIG", "SET", "maxmemory", "1")
	o.values.Store("k", "new")
	testenv.Equal(t, "deleting", nodes[0].Delete(t.Context(), "k"), nil)
	testenv.Equal(t, "a miss", nodes[0].get("j"), "v")
	nodes[1].await("k", "new")
}

func TestOpeningSaysWhatIsWrong(t *testing.T) {
	t.Parallel()
	redis := testenv.StartRedis(t)
	redis.Do(t, "ACL", "SETUSER", "deaf", "on", ">secret", "~*", "+@all", "resetchannels")
	for url, want := range map[string]string{"localhost": "no scheme", "redis://u:wrong@" + redis.Address: "WRONGPASS", "redis://deaf:secret@" + redis.Address: "channel"} {
		if _, err := rediscache.Open(rediscache.Options{URL: url, Timeout: patient}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", url, err, want)
		}
	}
}
