package robustness

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// TestSoak keeps the same processes through three spells of load and faults, and has the model check
// them as any other run. The first spell fills pools and caches, so the last must leave what it left.
func TestSoak(t *testing.T) {
	if *soakFor == 0 {
		t.Skip("it is long: run make soak")
	}
	const spells = 3
	var pages atomic.Int64
	var spellEnds []int
	s := scenario{
		name: "soak", seed: cmp.Or(*seed, uint64(time.Now().Unix())), topology: topology{controlPlane, follower, fileNode},
		gateway:   cachedPages,
		workloads: slices.Concat(everyWorkload, slices.Repeat([]workload{quotas, permits, spenders}, 4), []workload{leases, visitors(&pages), dawdlers}),
		plan: func(p *planner) {
			const episodeTime = 7 * time.Second
			for range spells {
				// These come in every spell, so that the first has filled whatever they fill.
				p.add(steady(warmUp), rollOut(p.anyEdit()), converge(), pauseStore(), wait(3*time.Second), resumeStore())
				p.add(steady(recovery), flushStore(), steady(recovery))
				p.addEpisodes(max(int(*soakFor/spells/episodeTime)-3, 1), []episode{outage, outage, dataLoss, disconnection, rollout})
				p.add(steady(recovery))
				spellEnds = append(spellEnds, len(p.steps))
			}
		},
	}
	s.replay = fmt.Sprintf("-timeout 0 -run TestSoak -soak %v -seed %d", *soakFor, s.seed)
	p := newPlan(s)
	f := startFleet(t, s, p.editions)

	var first []footprint
	from := 0
	for spell, end := range spellEnds {
		f.stallForGood()
		stalledAt := time.Now()
		stop := f.load(s.workloads)
		f.follow(p.steps[from:end]...)
		from = end
		stop()
		f.client.CloseIdleConnections()
		// A minute is longer than a node waits for any slow client that has not left.
		f.follow(wait(max(15*time.Second, time.Minute-time.Since(stalledAt))))
		for i, n := range f.nodes {
			now := n.footprint()
			t.Logf("spell %d, %s: %+v", spell+1, n.name, now)
			if spell == 0 {
				first = append(first, now)
			} else if was := first[i]; now.goroutines > was.goroutines+15 || now.files > was.files+10 || now.heapMiB > was.heapMiB+30 {
				t.Errorf("%s grew from %+v to %+v", n.name, was, now)
			}
		}
	}
	f.conclude()
	f.requireTraffic(pages.Load())
}

// requireTraffic fails a soak in which some frontend or limit admitted next to nothing, or no fault was felt.
func (f *fleet) requireTraffic(pages int64) {
	counts := map[string]int64{"the gateway": pages, overGRPC: 0, "degraded": 0, budget: 0}
	for _, l := range limits {
		counts[l.name] = 0
	}
	for _, call := range f.recorder.history().Calls {
		if call.Degraded {
			counts["degraded"]++
		}
		if call.Op == history.Check && call.Outcome == history.OK {
			counts[cmp.Or(call.Detail, call.Limit)]++
		}
	}
	f.t.Logf("admitted: %v", counts)
	for what, count := range counts {
		if float64(count) < soakFor.Seconds()/2 {
			f.t.Errorf("%s: %d are too few", what, count)
		}
	}
}

func leases(d *driver) {
	for d.sleep(10 * time.Millisecond) {
		via := d.anyNode()
		d.start(func() { via.check("leased", "hot") })
	}
}

// cachedPages starts a backend, and returns a gateway file that leads to it.
func cachedPages(f *fleet) string {
	backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if r.URL.Path == "/large" {
			_, _ = w.Write(make([]byte, 16<<20))
		}
	}))
	f.t.Cleanup(backend.Close)
	return `upstreams: {shop: {url: "` + backend.URL + `", idle_timeout: 20s}}
routes: [{name: pages, match: {path: "/pages/*"}, upstream: shop, cache: {ttl: 2s}}, {name: rest, upstream: shop}]`
}

func (f *fleet) gateway() string { return f.nodes[len(f.nodes)-1].gateway }

// visitors fetches cached pages through the gateway, and counts those that were served.
func visitors(served *atomic.Int64) workload {
	return func(d *driver) {
		for d.sleep(25 * time.Millisecond) {
			url := fmt.Sprint("http://", d.fleet.gateway(), "/pages/", d.IntN(50))
			d.start(func() {
				if status, _, _ := d.fleet.send(http.MethodGet, url, nil); status == http.StatusOK {
					served.Add(1)
				}
			})
		}
	}
}

// stall is the start of a request that goes no further.
type stall struct{ address, text string }

// stalls stop in the headers, in the body, in a handshake, and before reading the answer.
func (n *node) stalls() []stall {
	const halfABody = " HTTP/1.1\r\nHost: weir\r\nContent-Length: 900\r\n\r\n{"
	return []stall{
		{n.decisions, "POST /v1/check HTTP/1.1\r\nHost: weir\r\nX-Slow: "},
		{n.decisions, "POST /v1/check" + halfABody},
		{n.admin, "GET /metrics HTTP/1.1\r\n"},
		{n.grpc, "PRI * HTTP/2.0\r\n"},
		{n.fleet.gateway(), "POST /upload" + halfABody},
		{n.fleet.gateway(), "GET /large HTTP/1.1\r\nHost: weir\r\n\r\n"},
	}
}

func (s stall) open() (net.Conn, error) {
	conn, err := net.Dial("tcp", s.address)
	if err == nil {
		_, _ = io.WriteString(conn, s.text) // the node may hang up at any time
	}
	return conn, err
}

// stallForGood opens connections that never leave, so a node that waits for ever grows in each spell.
func (f *fleet) stallForGood() {
	for _, n := range f.nodes {
		for _, s := range slices.Repeat(n.stalls(), 15) {
			conn, err := s.open()
			f.must(err)
			f.t.Cleanup(func() { conn.Close() })
		}
	}
}

// dawdlers are slow clients that send a byte each second, and leave in the end.
func dawdlers(d *driver) {
	for d.sleep(200 * time.Millisecond) {
		s := pick(d.Rand, d.anyNode().stalls()...)
		seconds := d.IntN(15)
		d.start(func() {
			conn, err := s.open()
			if err != nil {
				d.fleet.t.Error(err)
				return
			}
			defer conn.Close()
			for ; seconds > 0 && d.sleep(time.Second); seconds-- {
				_, _ = io.WriteString(conn, " ")
			}
		})
	}
}

type footprint struct{ goroutines, files, heapMiB float64 }

// footprint takes the heap as the collector's goal, which follows what was live.
func (n *node) footprint() footprint {
	_, text, err := n.fleet.send(http.MethodGet, "http://"+n.admin+"/metrics", nil)
	n.fleet.must(err)
	read := func(name string) float64 {
		_, rest, _ := strings.Cut(string(text), "\n"+name+" ")
		line, _, _ := strings.Cut(rest, "\n")
		value, err := strconv.ParseFloat(line, 64)
		n.fleet.must(err)
		return value
	}
	return footprint{read("go_goroutines"), read("process_open_fds"), float64(int(read("go_memstats_next_gc_bytes")) >> 20)}
}
