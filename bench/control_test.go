package bench

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"os/exec"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/testenv"
)

// served is a running `weir serve`, and how to give its control plane commands.
type served struct {
	*testenv.Process
	b                         *testing.B
	program, web, grpc, admin string
}

const rootToken = "root"

func serve(b *testing.B, program string, flags ...string) *served {
	s := &served{b: b, program: program}
	s.Process = testenv.Start(b, exec.Command(program, append([]string{"serve", "--admin-token", rootToken, "--store-timeout", "1s", "--data-dir", b.TempDir(),
		"--listen", "127.0.0.1:0", "--grpc-listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"}, flags...)...))
	s.web, s.grpc, s.admin = s.await(`for=decisions url=http://(\S+)\n`), s.await(`for=grpc url=http://(\S+)\n`), s.await(`for=admin url=(\S+)\n`)
	return s
}

// await gives the pattern's group, once the log has it.
func (s *served) await(pattern string) (group string) {
	compiled := regexp.MustCompile(pattern)
	testenv.Eventually(s.b, pattern, func() bool { return compiled.MatchString(s.Output()) })
	return compiled.FindStringSubmatch(s.Output())[1]
}

func (s *served) weir(args ...string) string {
	cmd := exec.Command(s.program, append(args, "--admin", s.admin, "--token", rootToken)...)
	var errs strings.Builder
	cmd.Stderr = &errs
	output, err := cmd.Output()
	if err != nil {
		s.b.Fatalf("%v: %v: %s", args, err, &errs)
	}
	return strings.TrimSpace(string(output))
}

func (s *served) put(command, policy string) {
	s.weir("policy", command, testenv.File(s.b, "policy.yaml", "owner: bench\n"+policy), "--reason", "a benchmark")
}

func (s *served) newFollower(store string) *weir.Limiter {
	limiter, err := weir.New(weir.Config{
		Control: &weir.Control{URLs: []string{s.admin}, Token: rootToken, StartTimeout: time.Minute},
		Store:   store, StoreTimeout: time.Second, DataDir: s.b.TempDir(), Logger: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		s.b.Fatal(err)
	}
	s.b.Cleanup(func() { _ = limiter.Close() })
	return limiter
}

// BenchmarkDistribution is the time from the start of `weir policy apply` until the last of
// 100 `weir serve` processes runs the version. On PostgreSQL they follow another control plane.
func BenchmarkDistribution(b *testing.B) {
	const nodes, limits = 100, 50
	program := buildWeir(b)
	for _, database := range []string{"sqlite", "postgres"} {
		b.Run(database, func(b *testing.B) {
			var flags []string
			if database == "postgres" {
				flags = []string{"--database", testenv.StartPostgres(b).NewDatabase(b)}
			}
			commanded := serve(b, program, flags...)
			followed := commanded
			if flags != nil {
				followed = serve(b, program, flags...)
			}
			token, fleet := commanded.weir("token", "create", "fleet", "--role", "node"), make([]*served, nodes)
			for i := range fleet {
				fleet[i] = serve(b, program, "--control", followed.admin, "--control-token", token)
			}
			var took []float64
			for version := 2; version < 2+rounds; version++ {
				policy := "limits:\n"
				for i := range limits {
					policy += fmt.Sprintf("  - {name: l%d, match: {path: /api/%[1]d/*}, per: [tenant, user], rate: %d/min}\n", i, version)
				}
				time.Sleep(time.Second)
				start, last := time.Now(), time.Time{}
				commanded.put("apply", policy)
				time.Sleep(time.Second) // reading logs meanwhile would take the nodes' processors
				for _, n := range fleet {
					at, err := time.Parse(time.RFC3339Nano, n.await(fmt.Sprintf(`time=(\S+) level=INFO msg=policy_loaded source=control version=%d `, version)))
					if err != nil {
						b.Fatal(err)
					} else if at.After(last) {
						last = at
					}
				}
				took = append(took, float64(last.Sub(start).Milliseconds()))
			}
			b.ReportMetric(median(took), "median-ms")
			b.ReportMetric(slices.Max(took), "slowest-ms")
			b.ReportMetric(0, "ns/op")
		})
	}
}

// BenchmarkShadow races two like nodes, of which one has a candidate in shadow that lowers one limit.
func BenchmarkShadow(b *testing.B) {
	defer debug.SetGCPercent(debug.SetGCPercent(400))
	const (
		changed = "{name: each, per: a, rate: 1000k/365day, algorithm: token_bucket}"
		others  = ", {name: second, per: a, rate: 1M/min, algorithm: sliding_window}, {name: all, rate: 1000M/h}"
	)
	program := buildWeir(b)
	for _, way := range []string{"http", "grpc", "library"} {
		for _, store := range []string{"memory", "redis"} {
			for _, limits := range []string{changed, changed + others} {
				b.Run(fmt.Sprintf("%s/%s/limits=%d", way, store, strings.Count(limits, "name")), func(b *testing.B) {
					var nodes [2]*served
					var contenders [2]contender
					concurrent := callers
					for i := range nodes {
						address := store
						if store == "redis" {
							address = testenv.StartRedis(b).URL()
						}
						n, keys := serve(b, program, "--store", address), newKeySet(manyKeys).shuffled()
						n.put("apply", "limits: ["+limits+"]")
						if i == 1 {
							n.put("propose", "limits: ["+strings.Replace(limits, "1000k", "900k", 1)+"]")
							n.weir("policy", "promote", "3", "--to", "shadow")
						}
						nodes[i] = n
						switch way {
						case "http":
							contenders[i] = overHTTP(b, n.web, keys)
						case "grpc":
							contenders[i] = overGRPC(b, n.grpc, keys, "a")
						default:
							limiter, ctx := n.newFollower(address), b.Context()
							contenders[i] = func(_, n int) bool {
								d, err := limiter.Allow(ctx, weir.Request{Attrs: weir.Attrs{"a", keys.at(n)}})
								return err == nil && d.Allowed && !d.Degraded
							}
							if store == "memory" {
								concurrent = 1
							}
						}
						// Each key's usage is copied once, which is not the steady cost.
						warm(b, contenders[i])
					}
					before := nodes[1].skipped(warmUp)
					results := race(b, concurrent, contenders[0], contenders[1])
					after := nodes[1].skipped(warmUp + results[1].total)
					b.ReportMetric(median(results[0].rates), "alone/s")
					b.ReportMetric(100*(1-results[1].over(results[0])), "%-lost")
					b.ReportMetric(100*float64(after-before)/float64(results[1].total), "%-not-compared")
				})
			}
		}
	}
}

// skipped waits until the shadow has accounted for that many requests.
func (s *served) skipped(requests int64) int64 {
	var status struct {
		Shadow struct{ Compared, Skipped int64 }
	}
	testenv.Eventually(s.b, "every request to be counted", func() bool {
		time.Sleep(200 * time.Millisecond)
		err := json.Unmarshal([]byte(s.weir("policy", "status", "--json")), &status)
		return err == nil && status.Shadow.Compared+status.Shadow.Skipped == requests
	})
	return status.Shadow.Skipped
}

// warmUp requests meet nearly every key.
const warmUp = 1000 * callers

func warm(b *testing.B, decide contender) {
	var running sync.WaitGroup
	for caller := range callers {
		running.Go(func() {
			for n := caller; n < warmUp; n += callers {
				if !decide(caller, n) {
					b.Error("a request was not admitted")
					return
				}
			}
		})
	}
	running.Wait()
}

// BenchmarkTable times an import, one more row, and a rollback, each from its command to a following limiter's answers.
func BenchmarkTable(b *testing.B) {
	program := buildWeir(b)
	for _, size := range []int{1000, 100_000, 499_000} {
		b.Run(fmt.Sprint("rows=", size), func(b *testing.B) {
			n := serve(b, program)
			const policy = "attributes: {key: {secret: true}}\nlookup: {table: t, by: key, unknown: deny}\nlimits: [{name: a, per: [tenant, plan], rate: 1M/s}]"
			n.put("apply", policy)
			var csv strings.Builder
			csv.WriteString("key,tenant,plan\n")
			for i := range size {
				fmt.Fprintf(&csv, "key-%d,tenant-%[1]d,pro\n", i)
			}
			limiter, file := n.newFollower("memory"), testenv.File(b, "rows.csv", csv.String())
			until := func(key string, args ...string) float64 {
				start, done := time.Now(), make(chan struct{})
				go func() {
					defer close(done)
					n.weir(append([]string{"table"}, args...)...)
				}()
				testenv.Eventually(b, key, func() bool {
					d, _ := limiter.Allow(b.Context(), weir.Request{Attrs: weir.Attrs{"key", key}})
					return d.Allowed
				})
				took := time.Since(start)
				<-done
				time.Sleep(time.Duration(size) * 10 * time.Microsecond) // for the copies on disk
				return float64(took.Milliseconds())
			}
			b.ReportMetric(until("key-1", "import", "t", file), "import-ms")
			var took []float64
			for i := range 3 {
				took = append(took, until(fmt.Sprint("new-", i), "set", "t", fmt.Sprint("new-", i), "tenant=t"))
			}
			b.ReportMetric(median(took), "one-row-ms")
			n.put("apply", strings.Replace(policy, "1M/s", "2M/s", 1))
			testenv.Eventually(b, "the version", func() bool { return limiter.PolicyStatus().Version == 3 })
			time.Sleep(time.Duration(size) * 10 * time.Microsecond)
			start := time.Now()
			n.weir("policy", "rollback")
			testenv.Eventually(b, "the rollback", func() bool { return limiter.PolicyStatus().Version == 2 })
			b.ReportMetric(float64(time.Since(start).Milliseconds()), "rollback-ms")
			b.ReportMetric(0, "ns/op")
		})
	}
}
