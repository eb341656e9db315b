package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/cache"
	"github.com/weirhq/weir/cache/rediscache"
	"github.com/weirhq/weir/internal/base/filewatch"
	"github.com/weirhq/weir/internal/frontend/envoy"
	"github.com/weirhq/weir/internal/frontend/envoyconfig"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/limit/store/redis"
	"github.com/weirhq/weir/internal/testenv"
)

// storedPolicy has each algorithm, and each form of key.
const storedPolicy = `
units: {usd: {decimals: 6}}
attributes: {key: {secret: true}, login: {lowercase: true}}
limits:
  - {name: bucket, per: [user, tenant], rate: 100/h}
  - {name: leaky, per: ip, rate: 1/min, algorithm: leaky_bucket, max_wait: 1h}
  - {name: calendar, per: key, unit: usd, rate: 50/month, timezone: Asia/Shanghai}
  - {name: tokens, per: absent, unit: tokens, rate: 1000/h}
  - {name: log, per: login, rate: 100/h, algorithm: sliding_log, count_if: {status: 401}}
  - {name: window, per: path, rate: 100/h, algorithm: sliding_window}
  - {name: fixed, match: {path: "/a/{id}"}, per: id, rate: 100/h, algorithm: fixed_window}
  - {name: permits, concurrency: 9, hold: 1h}
  - {name: shared, rate: 100/h, guarantee: {per: [tenant], rates: {acme: 10/h}}}
`

// counters is a store, under storedPolicy and a file of Envoy's.
type counters struct {
	*testing.T
	*engine.Engine
	envoy *envoy.Service
}

func clockAt(after time.Duration) func() int64 { return storedAt.Add(after).UnixMicro }

func openCounters(t *testing.T, s store.Store) counters {
	e := engine.New(engine.Options{Store: s, Policy: must(policy.Parse([]byte(storedPolicy)))(t), Clock: clockAt(0)})
	t.Cleanup(func() { e.Close(); testenv.Equal(t, "closing", s.Close(), nil) })
	c := counters{t, e, envoy.New(envoy.Options{Engine: e})}
	c.envoy.SetConfig(must(envoyconfig.Parse([]filewatch.File{{Content: []byte("{domain: d, descriptors: [{key: k, rate_limit: {unit: hour, requests_per_unit: 100}}]}")}}, false))(t))
	return c
}

func (c counters) ask(caller int, peek bool) *decision.Decision {
	text := []string{"acme", "É " + strings.Repeat("long", 20)}[caller]
	call := &engine.Call{Request: decision.Request{
		Attributes: []string{"user", text, "tenant", text, "key", text, "login", text, "path", "/a/" + text, "ip", []string{"192.0.2.1", "2001:db8::1"}[caller]},
		Costs:      []amount.Cost{{Unit: "usd", Amount: amount.Decimal{Digits: 125, Decimals: 2}}, {Unit: "tokens", Amount: amount.Decimal{Digits: 100}}}, Peek: peek,
	}}
	testenv.Equal(c.T, "deciding", fmt.Sprint(c.Decide(c.Context(), call), call.Decision.Allowed, call.Decision.Degraded), "<nil> true false")
	return &call.Decision
}

func (c counters) askEnvoy() (remaining float64) {
	var answer struct {
		Statuses []struct{ LimitRemaining float64 }
	}
	_, body, err := c.envoy.DecideJSON(c.Context(), []byte(`{"domain": "d", "descriptors": [{"entries": [{"key": "k", "value": "v"}]}], "hitsAddend": 7}`))
	testenv.Equal(c.T, "Envoy's answer", fmt.Sprint(err, json.Unmarshal(body, &answer)), "<nil> <nil>")
	return answer.Statuses[0].LimitRemaining
}

func (c counters) finish(ticket string) bool {
	return must(c.Finish(c.Context(), ticket, decision.Usage{Status: 200, Used: []amount.Cost{{Unit: "tokens", Amount: amount.Decimal{Digits: 10}}}}))(c.T)
}

// use leaves a ticket that is finished, and some that are open.
func (c counters) use(dir string) {
	var tickets []string
	for _, caller := range []int{0, 0, 1, 1, 1} {
		tickets = append(tickets, c.ask(caller, false).Ticket)
	}
	c.finish(tickets[0])
	c.askEnvoy()
	writeBytes(c.T, filepath.Join(dir, "tickets"), []byte(strings.Join(tickets[:3], "\n")))
}

func (c counters) read(dir string) map[string]any {
	left := func() (all []string) {
		for caller := range 2 {
			for _, l := range c.ask(caller, true).Limits {
				all = append(all, fmt.Sprint(l.Limit.Name, " has ", l.Remaining, ", and all in ", l.ResetAfter))
			}
		}
		return all
	}
	found := map[string]any{"before": left(), "envoy": c.askEnvoy()}
	for i, ticket := range strings.Fields(readText(c.T, filepath.Join(dir, "tickets"))) {
		found[fmt.Sprint("finish ", i, " is a repeat")] = c.finish(ticket)
	}
	found["finished"] = left()
	return found
}

func storedSnapshot() storedKind {
	open := func(t *testing.T, dir string, after time.Duration) counters {
		return openCounters(t, must(memory.Open(memory.Options{Snapshot: filepath.Join(dir, "counters.snapshot"), Clock: clockAt(after)}))(t))
	}
	return storedKind{
		write: func(t *testing.T, dir string) { open(t, dir, 0).use(dir) },
		reads: map[string]func(*testing.T, string) any{"counters": func(t *testing.T, dir string) any { return open(t, dir, time.Second).read(dir) }},
	}
}

// dumpedKey is as DUMP and PTTL give it, which later servers restore.
type dumpedKey struct {
	Name string
	TTL  int64
	Dump []byte
}

func storedRedis() storedKind {
	open := func(t *testing.T, server *testenv.Redis, after time.Duration) counters {
		return openCounters(t, must(redis.Open(redis.Options{URL: server.URL(), Timeout: time.Minute, Clock: clockAt(after)}))(t))
	}
	cached := func(t *testing.T, server *testenv.Redis, origin string) string {
		shared := must(rediscache.Open(rediscache.Options{URL: server.URL(), Timeout: time.Minute}))(t)
		defer shared.Close()
		c := must(cache.New(cache.Options[string]{Name: "c", Shared: shared, TTL: time.Hour, Load: func(context.Context, string) (string, error) { return origin, nil }}))(t)
		defer c.Close()
		return must(c.Get(t.Context(), "key"))(t)
	}
	return storedKind{
		write: func(t *testing.T, dir string) {
			server := testenv.StartRedis(t)
			open(t, server, 0).use(dir)
			cached(t, server, "as it was stored")
			var keys []dumpedKey
			for _, name := range must(server.Do(t, "KEYS", "*").AsStrSlice())(t) {
				keys = append(keys, dumpedKey{name, must(server.Do(t, "PTTL", name).AsInt64())(t), []byte(server.Text(t, "DUMP", name))})
			}
			writeBytes(t, filepath.Join(dir, "keys.json"), must(json.Marshal(keys))(t))
		},
		reads: map[string]func(*testing.T, string) any{"counters": func(t *testing.T, dir string) any {
			server, keys := testenv.StartRedis(t), []dumpedKey{}
			testenv.Equal(t, "the keys", json.Unmarshal([]byte(readText(t, filepath.Join(dir, "keys.json"))), &keys), nil)
			for _, key := range keys {
				server.Do(t, "RESTORE", key.Name, fmt.Sprint(key.TTL), string(key.Dump))
			}
			found := open(t, server, time.Second).read(dir)
			found["cached"] = cached(t, server, "loaded anew")
			return found
		}},
	}
}
