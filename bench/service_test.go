package bench

import (
	"encoding/json"
	"fmt"
	"net/http"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/testenv"
)

// The calls a second that are offered while latency is measured. Every peer keeps up with them.
const offeredRate, offeredAlone = 5000, 500

const batchSize = 100

// node is `weir serve` with its defaults, and so with its metrics and history.
type node struct {
	*served
	keys      keySet
	redis     []int
	started   time.Time
	hasLeases bool
}

func startNode(b *testing.B, program string, keys keySet, onRedis bool, flags ...string) *node {
	n := &node{keys: keys, started: time.Now()}
	if onRedis {
		server := testenv.StartRedis(b)
		n.redis, flags = []int{server.Pid()}, append(flags, "--store", server.URL())
	}
	n.served = serve(b, program, flags...)
	return n
}

func byFiles() []string { return []string{"--envoy-config", "testdata/envoy"} }

// byPolicy has a token bucket for each descriptor. Each has a condition, so that requests need matching.
func byPolicy(b *testing.B, keys keySet, descriptors int, more string) []string {
	policy := "attributes: {a: {header: X-A}}\nlimits:\n"
	for _, key := range descriptorKeys[:descriptors] {
		policy += fmt.Sprintf("  - {name: %s, except: {plan: free}, per: %[1]s, rate: %d/365day, algorithm: token_bucket%s}\n", key, keys.allowance, more)
	}
	return []string{"--policy", testenv.File(b, "policy.yaml", policy)}
}

func (n *node) entrant(name string, decide contender, audit func(int64)) entrant {
	return entrant{name: name, decide: decide, server: n.Pid(), redis: n.redis, audit: audit}
}

func checkOf(name, more string) string { return `{"attributes": {"a": "` + name + `"}` + more + `}` }

func batchOf(names []string, more string) string {
	checks := make([]string, len(names))
	for i, name := range names {
		checks[i] = checkOf(name, more)
	}
	return `{"checks": [` + strings.Join(checks, ",") + `]}`
}

// auditPolicy adds up the first limit's counters, which are charged if and only if the others are.
func (n *node) auditPolicy(each int64) func(int64) {
	return func(calls int64) {
		if n.hasLeases {
			time.Sleep(2 * time.Second) // for leases to go back
		}
		var used int64
		for some := range slices.Chunk(n.keys.names, 1000) {
			var answer struct {
				Results []struct{ Limits []struct{ Remaining int64 } }
			}
			response, err := http.Post("http://"+n.web+"/v1/check/batch", "", strings.NewReader(batchOf(some, `, "peek": true`)))
			if err != nil || json.NewDecoder(response.Body).Decode(&answer) != nil || response.Body.Close() != nil {
				n.b.Fatal("the counters could not be read: ", err)
			}
			for _, result := range answer.Results {
				used += int64(n.keys.allowance) - result.Limits[0].Remaining
			}
		}
		wantCounted(n.b, calls*each, used, n.keys.refilled(n.started))
		if n.decisions() != calls*each {
			n.b.Fatalf("%d were admitted, and the metrics count %d exact decisions", calls*each, n.decisions())
		}
	}
}

// BenchmarkGRPC has all callers on one connection, as Envoy's are.
func BenchmarkGRPC(b *testing.B) {
	defer debug.SetGCPercent(debug.SetGCPercent(400))
	program := buildWeir(b)
	for _, c := range []struct{ keys, descriptors, callers int }{{manyKeys, 1, callers}, {manyKeys, 3, callers}, {1, 1, callers}, {manyKeys, 1, 1}} {
		b.Run(fmt.Sprintf("keys=%d,descriptors=%d,callers=%d", c.keys, c.descriptors, c.callers), func(b *testing.B) {
			keys, attributes := newKeySet(c.keys), descriptorKeys[:c.descriptors]
			var entrants []entrant
			for _, store := range []string{"redis", "memory"} {
				n := startNode(b, program, keys, store == "redis", byFiles()...)
				entrants = append(entrants, n.entrant("files-"+store, overGRPC(b, n.grpc, keys, attributes...), auditFiles(b, n.grpc, keys, c.descriptors)))
				n = startNode(b, program, keys, store == "redis", byPolicy(b, keys, c.descriptors, "")...)
				entrants = append(entrants, n.entrant("policy-"+store, overGRPC(b, n.grpc, keys, attributes...), n.auditPolicy(1)))
			}
			if c.keys == 1 {
				n := startNode(b, program, keys, true, byPolicy(b, keys, c.descriptors, ", accuracy: leased")...)
				n.hasLeases = true
				entrants = append(entrants, n.entrant("policy-leased", overGRPC(b, n.grpc, keys, attributes...), n.auditPolicy(1)))
			}
			if p := startRatelimit(b); p != nil {
				entrants = append(entrants, p.asRatelimit(overGRPC(b, p.grpc, keys, attributes...), auditFiles(b, p.grpc, keys, c.descriptors)))
			}
			if p := startGubernator(b); p != nil {
				entrants = append(entrants, p.asGubernator(b, keys, c.descriptors))
			}
			for _, store := range []string{"redis", "memory"} {
				if p := startLimitador(b, c.descriptors, store == "redis"); p != nil {
					entrants = append(entrants, p.asLimitador(b, "limitador-"+store, keys, c.descriptors))
				}
			}
			// A call to throttlecrab has only one key.
			if c.descriptors == 1 {
				if p := startThrottlecrab(b); p != nil {
					entrants = append(entrants, p.asThrottlecrab(b, keys))
				}
			}
			contest(b, c.callers, offeredTo(c.callers), entrants...)
		})
	}
}

func offeredTo(callers int) float64 {
	if callers == 1 {
		return offeredAlone
	}
	return offeredRate
}

func (p *peer) asRatelimit(decide contender, audit func(int64)) entrant {
	return entrant{name: "ratelimit", isPeer: true, decide: decide, server: p.Pid(), redis: p.redis, audit: audit}
}

// exchanging gives each caller a connection, and sends the requests in an order that no cache foresees.
func exchanging(b *testing.B, address string, callers int, requests []string) contender {
	lines := make([]*line, callers)
	return func(caller, n int) bool {
		// A server closes a connection that stays silent at first, so each is made when it is needed.
		if lines[caller] == nil {
			lines[caller] = dialLine(b, address)
		}
		return lines[caller].exchange(requests[scatter(n, len(requests))]) == http.StatusOK
	}
}

func posting(b *testing.B, address string, callers int, path string, bodies []string) contender {
	requests := make([]string, len(bodies))
	for i, body := range bodies {
		requests[i] = requestText("POST "+path, "Content-Type: application/json\r\nContent-Length: "+strconv.Itoa(len(body)), body)
	}
	return exchanging(b, address, callers, requests)
}

// BenchmarkHTTP has Weir's counters in Redis, unless an entrant's name says otherwise.
func BenchmarkHTTP(b *testing.B) {
	defer debug.SetGCPercent(debug.SetGCPercent(400))
	program, keys := buildWeir(b), newKeySet(manyKeys)
	var checks, batches, envoys, subrequests []string
	for _, name := range keys.names {
		subrequests = append(subrequests, requestText("GET /v1/auth", "X-Forwarded-Method: GET\r\nX-Forwarded-Host: shop.example\r\nX-Forwarded-Uri: /products/7\r\nX-A: "+name, ""))
		checks, envoys = append(checks, checkOf(name, "")), append(envoys, `{"domain": "bench", "descriptors": [{"entries": [{"key": "a", "value": "`+name+`"}]}]}`)
	}
	for some := range slices.Chunk(keys.names, batchSize) {
		batches = append(batches, batchOf(some, ""))
	}
	for _, callers := range []int{callers, 1} {
		b.Run(fmt.Sprint("callers=", callers), func(b *testing.B) {
			n := startNode(b, program, keys, true, byPolicy(b, keys, 1, "")...)
			entrants := []entrant{n.entrant("check", posting(b, n.web, callers, "/v1/check", checks), n.auditPolicy(1))}
			n = startNode(b, program, keys, true, byPolicy(b, keys, 1, "")...)
			entrants = append(entrants, n.entrant("forward-auth", exchanging(b, n.web, callers, subrequests), n.auditPolicy(1)))
			n = startNode(b, program, keys, false, byPolicy(b, keys, 1, "")...)
			entrants = append(entrants, n.entrant("check-memory", posting(b, n.web, callers, "/v1/check", checks), n.auditPolicy(1)))
			n = startNode(b, program, keys, true, byFiles()...)
			entrants = append(entrants, n.entrant("json", posting(b, n.web, callers, "/json", envoys), auditFiles(b, n.grpc, keys, 1)))
			if callers > 1 {
				n = startNode(b, program, keys, true, byPolicy(b, keys, 1, "")...)
				batch := n.entrant("batch", posting(b, n.web, callers, "/v1/check/batch", batches), n.auditPolicy(batchSize))
				batch.batch = batchSize
				entrants = append(entrants, batch)
			}
			if p := startRatelimit(b); p != nil {
				entrants = append(entrants, p.asRatelimit(posting(b, p.web, callers, "/json", envoys), auditFiles(b, p.grpc, keys, 1)))
			}
			if p := startThrottlecrab(b); p != nil {
				entrants = append(entrants, p.asThrottlecrabOverHTTP(b, keys, callers))
			}
			contest(b, callers, offeredTo(callers), entrants...)
		})
	}
}

// BenchmarkCluster compares what a decision costs a Cluster of three with what it costs one primary.
func BenchmarkCluster(b *testing.B) {
	defer debug.SetGCPercent(debug.SetGCPercent(400))
	program, keys := buildWeir(b), newKeySet(manyKeys)
	cluster := testenv.StartCluster(b, false)
	alone := startNode(b, program, keys, true, byPolicy(b, keys, 1, "")...)
	sharded := startNode(b, program, keys, false, append(byPolicy(b, keys, 1, ""), "--store", cluster.URL)...)
	for _, server := range cluster.Primaries {
		sharded.redis = append(sharded.redis, server.Pid())
	}
	primary := alone.entrant("primary", overGRPC(b, alone.grpc, keys, "a"), alone.auditPolicy(1))
	primary.isPeer = true
	contest(b, callers, offeredRate, primary, sharded.entrant("cluster", overGRPC(b, sharded.grpc, keys, "a"), sharded.auditPolicy(1)))
}
