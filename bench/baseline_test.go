package bench

import (
	"fmt"
	"os"
	"runtime/debug"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

// baselineRaces is how many races a ratio is the median of, since a change of a few percent is
// within the noise of one.
const baselineRaces = 3

// BenchmarkBaseline races this tree against the program that BENCH_BASELINE names, such as the
// last release, so that a change shows what it costs.
func BenchmarkBaseline(b *testing.B) {
	baseline := os.Getenv("BENCH_BASELINE")
	if baseline == "" {
		b.Skip("set BENCH_BASELINE to another build of weir")
	}
	defer debug.SetGCPercent(debug.SetGCPercent(400))
	program, keys := buildWeir(b), newKeySet(manyKeys)
	var checks []string
	for _, name := range keys.names {
		checks = append(checks, checkOf(name, ""))
	}
	budget := func(b *testing.B) []string {
		return []string{"--policy", testenv.File(b, "policy.yaml", strings.Replace(keys.window("month"), "user", "a", 1))}
	}
	for _, store := range []string{"memory", "redis"} {
		start := func(b *testing.B, program string, flags []string) *node {
			return startNode(b, program, keys, store == "redis", flags...)
		}
		ways := []struct {
			name    string
			callers int
			start   func(b *testing.B, program string) contender
		}{
			{"grpc", callers, func(b *testing.B, program string) contender {
				return overGRPC(b, start(b, program, byPolicy(b, keys, 1, "")).grpc, keys, "a")
			}},
			{"grpc-files", callers, func(b *testing.B, program string) contender {
				return overGRPC(b, start(b, program, byFiles()).grpc, keys, "a")
			}},
			{"grpc-budget", callers, func(b *testing.B, program string) contender {
				return overGRPC(b, start(b, program, budget(b)).grpc, keys, "a")
			}},
			{"http", callers, func(b *testing.B, program string) contender {
				return posting(b, start(b, program, byPolicy(b, keys, 1, "")).web, callers, "/v1/check", checks)
			}},
			{"gateway", connections, func(b *testing.B, program string) contender {
				return throughGateway(b, program, store, keys, "")
			}},
			{"gateway-hit", connections, func(b *testing.B, program string) contender {
				return throughGateway(b, program, store, keys, ", cache: {ttl: 1h, public: true}")
			}},
			{"gateway-own-hit", connections, func(b *testing.B, program string) contender {
				return throughGateway(b, program, store, newKeySet(1000), ", cache: {ttl: 1h}")
			}},
		}
		for _, way := range ways {
			b.Run(store+"/"+way.name, func(b *testing.B) {
				ours, theirs := way.start(b, program), way.start(b, baseline)
				var ratios []float64
				for range baselineRaces {
					results := race(b, way.callers, ours, theirs)
					ratios = append(ratios, results[0].over(results[1]))
				}
				b.ReportMetric(median(ratios), "x-baseline")
			})
		}
	}
}

// throughGateway starts a gateway with one limit and one route, which has those further keys.
func throughGateway(b *testing.B, program, store string, keys keySet, routeKeys string) contender {
	backend := startNginx(b, 1, "", "return 200 "+strings.Repeat("x", 1024)+";")
	file := fmt.Sprintf(`{upstreams: {u: {url: "http://%s", breaker: true}}, routes: [{upstream: u%s}]}`, backend, routeKeys)
	if store == "redis" {
		store = testenv.StartRedis(b).URL()
	}
	_, address := startGateway(b, program, "attributes: {user: {header: X-User}}\n"+keys.policy(), file, "--store", store)
	return through(b, address, keys)
}
