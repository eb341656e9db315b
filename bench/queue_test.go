package bench

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/testenv"
)

// arrivals is a backend that notes when each order comes.
type arrivals struct {
	mu      sync.Mutex
	times   []time.Time
	seen    []bool
	missing int
}

func (a *arrivals) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	n, _ := strconv.Atoi(r.URL.RawQuery)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.times = append(a.times, time.Now())
	if !a.seen[n] {
		a.seen[n], a.missing = true, a.missing-1
	}
	fmt.Fprint(w, `{"ordered": true}`)
}

func (a *arrivals) areComplete() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.missing == 0
}

func busiestSecond(times []time.Time) (most int) {
	first := 0
	for last, at := range times {
		for at.Sub(times[first]) > time.Second {
			first++
		}
		most = max(most, last-first+1)
	}
	return most
}

// flood sends orders of 200 bytes as fast as they are taken, and gives how many that was a second.
func flood(b *testing.B, addresses []string, from, to int, keyed bool) float64 {
	var next atomic.Int64
	var callers sync.WaitGroup
	body, start := strings.Repeat("x", 200), time.Now()
	next.Store(int64(from))
	for caller := range connections {
		l := dialLine(b, addresses[caller%len(addresses)])
		callers.Go(func() {
			for n := next.Add(1) - 1; n < int64(to) && !b.Failed(); n = next.Add(1) - 1 {
				header, number := "Content-Type: text/plain\r\nContent-Length: 200", strconv.FormatInt(n, 10)
				if keyed {
					header += "\r\nIdempotency-Key: " + number
				}
				if status := l.send("POST /orders?"+number, header, body); status != http.StatusAccepted {
					b.Errorf("order %d got %d", n, status)
				}
			}
		})
	}
	callers.Wait()
	if b.Failed() {
		b.FailNow()
	}
	return float64(to-from) / time.Since(start).Seconds()
}

func startNATS(b *testing.B) (url string) {
	program := filepath.Join(b.TempDir(), "nats-server")
	build := exec.Command("go", "build", "-o", program, "github.com/nats-io/nats-server/v2")
	build.Dir = ".."
	if output, err := build.CombinedOutput(); err != nil {
		b.Fatal(err, string(output))
	}
	address := testenv.FreeAddress(b)
	server := testenv.Start(b, exec.Command(program, "-js", "-sd", b.TempDir(), "-a", "127.0.0.1", "-p", strings.TrimPrefix(address, "127.0.0.1:")))
	testenv.Eventually(b, "NATS to start", func() bool { return strings.Contains(server.Output(), "Server is ready") })
	return "nats://" + address
}

func startQueue(b *testing.B, program, backend, settings string, flags ...string) (*served, string) {
	file := fmt.Sprintf(`{upstreams: {u: {url: %q, breaker: true}}, routes: [{name: orders, upstream: u, queue: {%s}}]}`, backend, settings)
	node, address := startGateway(b, program, "baseline: none", file, flags...)
	node.weir("queue") // it waits for the broker
	return node, address
}

// BenchmarkFlashSale floods a backend that may get 2,000 a second. Every node both accepts and delivers.
func BenchmarkFlashSale(b *testing.B) {
	defer debug.SetGCPercent(debug.SetGCPercent(400))
	const orders = 100_000
	program := buildWeir(b)
	for _, c := range []struct {
		name  string
		nodes int
		keyed bool
	}{{"embedded", 1, false}, {"embedded-keys", 1, true}, {"nats-three-nodes", 3, false}} {
		b.Run(c.name, func(b *testing.B) {
			got := &arrivals{seen: make([]bool, orders), missing: orders, times: make([]time.Time, 0, orders)}
			backend := httptest.NewServer(got)
			defer backend.Close()
			var flags, addresses []string
			if c.nodes > 1 {
				flags = []string{"--queue", startNATS(b), "--store", testenv.StartRedis(b).URL()}
			}
			for range c.nodes {
				_, address := startQueue(b, program, backend.URL, "rate: 2000/s", slices.Clip(flags)...)
				addresses = append(addresses, address)
			}
			b.ReportMetric(flood(b, addresses, 0, orders, c.keyed), "accepted/s")
			testenv.Eventually(b, "every order to arrive", got.areComplete)
			backend.Close()
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(len(got.times)-orders), "repeats")
			b.ReportMetric(float64(busiestSecond(got.times)), "busiest-second")
			b.ReportMetric(orders/got.times[len(got.times)-1].Sub(got.times[0]).Seconds(), "delivered/s")
		})
	}
}

func residentMiB(b *testing.B, pid int) float64 {
	status, err := os.ReadFile(fmt.Sprint("/proc/", pid, "/status"))
	if err != nil {
		b.Fatal(err)
	}
	kib, _ := strconv.ParseFloat(string(regexp.MustCompile(`RssAnon:\s+(\d+)`).FindSubmatch(status)[1]), 64)
	return kib / 1024
}

// BenchmarkBacklogMemory reads the memory of a node with the embedded queue as that gets more jobs: paused, paused with a key for each, and with their results kept.
func BenchmarkBacklogMemory(b *testing.B) {
	program := buildWeir(b)
	for name, counts := range map[string][]int{"backlog": {100_000, 500_000, 2_000_000}, "keys": {100_000, 600_000}, "results": {100_000, 600_000}} {
		b.Run(name, func(b *testing.B) {
			backend := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
			defer backend.Close()
			node, address := startQueue(b, program, backend.URL, "concurrency: 64, max_depth: 9000000")
			if name != "results" {
				node.weir("queue", "pause", "orders")
			}
			sent := 0
			for _, count := range counts {
				flood(b, []string{address}, sent, count, name == "keys")
				sent = count
				for name == "results" && !strings.Contains(node.weir("queue"), "idle") {
					time.Sleep(time.Second)
				}
				b.ReportMetric(residentMiB(b, node.Pid()), fmt.Sprintf("MiB-at-%04dk", count/1000))
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

// BenchmarkSyncedQueue counts the requests that the gateway accepts from 64 callers, with delivery paused.
func BenchmarkSyncedQueue(b *testing.B) {
	defer debug.SetGCPercent(debug.SetGCPercent(400))
	program := buildWeir(b)
	for _, c := range []struct {
		name  string
		keyed bool
		flags []string
	}{{"default", false, nil}, {"keys", true, nil}, {"unsynced", false, []string{"--queue-sync=false"}}} {
		b.Run(c.name, func(b *testing.B) {
			backend := httptest.NewServer(http.NotFoundHandler())
			defer backend.Close()
			node, address := startQueue(b, program, backend.URL, "rate: 2000/s", c.flags...)
			node.weir("queue", "pause", "orders")
			b.ReportMetric(flood(b, []string{address}, 0, 50_000, c.keyed), "accepted/s")
			b.ReportMetric(0, "ns/op")
		})
	}
}
