package faults

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/base/faultproxy"
	"github.com/weirhq/weir/internal/testenv"
)

// site is a region: its own Redis, and two limiters of which the first answers the others.
type site struct {
	redis    *testenv.Redis
	gate     *faultproxy.Proxy
	limiters []*weir.Limiter
	turn     int
}

func (s *site) ask(t *testing.T, request weir.Request) weir.Decision {
	s.turn++
	return ask(t, s.limiters[s.turn%len(s.limiters)], request)
}

func (s *site) admitted(t *testing.T, n int, request weir.Request) (admitted int) {
	for range n {
		if s.ask(t, request).Allowed {
			admitted++
		}
	}
	return admitted
}

// startSites puts between, if given, on the way into each region.
func startSites(t *testing.T, limits string, between func(http.Handler) http.Handler, names ...string) (sites []*site) {
	peers, servers := map[string][]string{}, []*httptest.Server{}
	for _, name := range names {
		server := httptest.NewUnstartedServer(nil)
		t.Cleanup(server.Close)
		s := &site{redis: testenv.StartRedis(t), gate: testenv.Gate(t, server.Listener.Addr().String())}
		sites, servers, peers[name] = append(sites, s), append(servers, server), []string{"http://" + s.gate.Address()}
	}
	for i, s := range sites {
		for range 2 {
			s.limiters = append(s.limiters, newLimiter(t, limits, weir.Config{
				Store: s.redis.URL(), StoreTimeout: time.Minute, Nodes: 2, RecoveryRamp: -1,
				Region: weir.Region{Name: names[i], Peers: peers, Token: "shared-secret", Timeout: 2 * time.Second},
			}))
		}
		servers[i].Config.Handler = s.limiters[0].RegionHandler()
		if between != nil {
			servers[i].Config.Handler = between(servers[i].Config.Handler)
		}
		servers[i].Start()
	}
	return sites
}

// meter is an exact bucket that is told of every admission in any region.
type meter struct {
	*testing.T
	rate, burst, level float64
	at                 time.Time
}

// offer sends each site its rate for the span, and gives each one's admissions a second.
// A machine that cannot keep up sends less, in the same proportions.
func (m *meter) offer(sites []*site, span time.Duration, rates ...float64) []float64 {
	start, sent, admitted := time.Now(), make([]float64, len(sites)), make([]float64, len(sites))
	due := func(i int) float64 { return (sent[i] + 0.5) / rates[i] }
	for time.Since(start) < span {
		next := 0
		for i := range sites {
			if due(i) < due(next) {
				next = i
			}
		}
		time.Sleep(time.Until(start.Add(time.Duration(due(next) * float64(time.Second)))))
		sent[next]++
		if asked := time.Now(); sites[next].ask(m.T, weir.Request{}).Allowed {
			admitted[next] += 1 / span.Seconds()
			m.admit(asked)
		}
	}
	return admitted
}

// admit takes the charge as made at the earliest instant at which it fits.
func (m *meter) admit(asked time.Time) {
	m.level, m.at = max(m.level-m.rate*max(asked.Sub(m.at).Seconds(), 0), 0)+1, later(asked, m.at)
	if over := m.level - m.burst; over > 0 {
		m.level, m.at = m.burst, m.at.Add(time.Duration(over/m.rate*float64(time.Second)))
		if early := time.Until(m.at); early > 0 {
			m.Fatalf("the regions passed the limit: an admission came %v early", early)
		}
	}
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

const halves = "regions: {mode: split, shares: {eu: 50%, us: 50%}}"

func TestSplitFollowsDemandThroughAPartition(t *testing.T) {
	sites := startSites(t, "{name: a, rate: 100/s, "+halves+"}", nil, "eu", "us")
	m := &meter{T: t, rate: 100, burst: 100}
	reach := func(what string, eu, us, least float64) {
		t.Helper()
		streak := 0 // one span alone could live on the burst
		testenv.Eventually(t, what, func() bool {
			got := m.offer(sites, 2*time.Second, eu, us)
			t.Logf("%s: %.0f", what, got)
			if got[0]+got[1] < least {
				streak = -1
			}
			streak++
			return streak == 2
		})
	}
	reach("demand of 90:10", 180, 20, 95)
	testenv.Eventually(t, "a report of that", func() bool {
		m.offer(sites, time.Second/2, 180, 20)
		hot, _ := sites[0].limiters[0].HotKeys()
		k := hot[0]
		t.Logf("%+v", k)
		return k.Share >= 0.6 && k.Share <= 0.9 && k.GlobalLimit == 100 && k.GlobalUsed >= 50 && k.GlobalUsed <= 100
	})

	for _, s := range sites {
		s.gate.Cut()
	}
	m.offer(sites, 3*time.Second, 200, 200)
	reach("more than the configured share, while cut off", 200, 0, 60)
	m.offer(sites, 2*time.Second, 200, 200)
	for _, s := range sites {
		s.gate.Heal()
	}
	reach("demand of 10:90", 20, 180, 95)
}

// lossy drops, repeats and delays calls, and drops answers.
func lossy(seed uint64) func(http.Handler) http.Handler {
	var mu sync.Mutex
	random := rand.New(rand.NewPCG(seed, 1))
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			mu.Lock()
			dice := random.IntN(10)
			mu.Unlock()
			body, _ := io.ReadAll(r.Body)
			deliver := func(w http.ResponseWriter) {
				again := httptest.NewRequest(r.Method, r.URL.Path, bytes.NewReader(body))
				again.Header = r.Header
				next.ServeHTTP(w, again)
			}
			switch dice {
			case 0:
			case 1:
				deliver(httptest.NewRecorder())
			case 2:
				deliver(httptest.NewRecorder())
				deliver(w)
			case 3:
				time.Sleep(300 * time.Millisecond)
				deliver(w)
			case 4:
				deliver(w)
				time.Sleep(300 * time.Millisecond)
			default:
				deliver(w)
			}
		})
	}
}

func TestSplitNeverPassesTheLimitOnALossyNetwork(t *testing.T) {
	const limit, tenants = 300, 4
	for seed, algorithm := range []string{"token_bucket", "fixed_window"} {
		t.Run(algorithm, func(t *testing.T) {
			sites := startSites(t, fmt.Sprintf("{name: a, per: k, rate: %d/365day, algorithm: %s, regions: {mode: split, shares: {eu: 50%%, us: 30%%, ap: 20%%}}}", limit, algorithm),
				lossy(uint64(seed)), "eu", "us", "ap")
			random, admitted := rand.New(rand.NewPCG(uint64(seed), 2)), [tenants]int{}
			offer := func(site func(tenant int) int) (least int) {
				for range 20 {
					for k := range tenants {
						admitted[k] += sites[site(k)].admitted(t, 1, weir.Request{Attrs: weir.Attrs{"k", fmt.Sprint(k)}})
						if admitted[k] > limit {
							t.Fatalf("tenant %d got %d of %d", k, admitted[k], limit)
						}
					}
					time.Sleep(10 * time.Millisecond)
				}
				return min(admitted[0], admitted[1], admitted[2], admitted[3])
			}
			// Tenant 3 wanders, and each of the others stays in one region.
			testenv.Eventually(t, "95% of the limit", func() bool {
				at := random.IntN(3)
				return offer(func(k int) int { return []int{0, 1, 2, at}[k] }) >= limit*95/100
			})
			for range 10 {
				offer(func(int) int { return random.IntN(3) })
			}
		})
	}
}

func TestSplitLendsOnlyWhatIsUnspent(t *testing.T) {
	sites := startSites(t, "{name: a, rate: 900/365day, "+halves+"}", nil, "eu", "us")
	total := sites[1].admitted(t, 400, weir.Request{})
	testenv.Eventually(t, "the rest to move", func() bool {
		total += sites[0].admitted(t, 50, weir.Request{})
		return total >= 890
	})
	for range 100 {
		total += sites[0].admitted(t, 1, weir.Request{}) + sites[1].admitted(t, 1, weir.Request{})
		time.Sleep(10 * time.Millisecond)
	}
	if total > 900 {
		t.Errorf("%d were admitted", total)
	}
}

func TestHomeDecidesForAll(t *testing.T) {
	sites := startSites(t, `{name: a, per: k, rate: 40/365day, algorithm: token_bucket, regions: {mode: home, home: eu}},
		{name: here, match: {also: x}, rate: 100/365day, algorithm: token_bucket},
		{name: permit, match: {slow: x}, concurrency: 1, on_store_failure: closed, regions: {mode: home, home: eu}}`, nil, "eu", "us")
	eu, us := sites[0], sites[1]
	with := func(attrs ...string) weir.Request { return weir.Request{Attrs: attrs} }
	answers := func(s *site) {
		testenv.Eventually(t, "the home to answer", func() bool {
			return !slices.ContainsFunc(s.limiters, func(l *weir.Limiter) bool { return ask(t, l, weir.Request{Peek: true}).Degraded })
		})
	}
	want := func(what string, got, want any) {
		t.Helper()
		if got != want {
			t.Errorf("%s: got %v, want %v", what, got, want)
		}
	}
	answers(us)
	want("in both", eu.admitted(t, 15, with("k", "1"))+us.admitted(t, 50, with("k", "1", "also", "x")), 40)
	want("left of the region's own limit", us.admitted(t, 40, with("k", "2", "also", "x"))+us.admitted(t, 40, with("k", "3", "also", "x")), 75)
	want("left at home after denials here", eu.admitted(t, 40, with("k", "3")), 5)

	held := us.ask(t, with("k", "4", "slow", "x"))
	want("a second permit", eu.ask(t, with("k", "4", "slow", "x")).Allowed, false)
	want("finish", held.Finish(t.Context(), 200), nil)
	want("once it is freed", eu.ask(t, with("k", "4", "slow", "x")).Allowed, true)

	eu.gate.Cut()
	want("cut off, a quarter for each of its nodes", us.admitted(t, 2, with("k", "5"))+us.admitted(t, 50, with("k", "5")), 20)
	want("a closed limit", us.ask(t, with("k", "6", "slow", "x")).Reason, weir.ReasonStoreUnavailable)
	eu.gate.Heal()
	answers(us)
	eu.redis.Stop(os.Kill)
	want("degraded while the home's store is down", us.ask(t, with("k", "7")).Degraded, true)
}

func TestIndependentRegionsEachHaveTheLimit(t *testing.T) {
	for i, s := range startSites(t, "{name: a, rate: 10/365day, algorithm: token_bucket}, {name: b, match: {region: us}, rate: 4/365day, algorithm: token_bucket}", nil, "eu", "us") {
		if got := s.admitted(t, 20, weir.Request{Attrs: weir.Attrs{"region", "eu"}}); got != []int{10, 4}[i] {
			t.Errorf("region %d admitted %d", i, got)
		}
	}
}

func TestRegionCallsAreChecked(t *testing.T) {
	handler := startSites(t, "{name: a, rate: 10/s, "+halves+"}", nil, "eu", "us")[0].limiters[0].RegionHandler()
	for _, c := range []struct {
		token, body string
		status      int
	}{
		{"shared-secret", `{"From": "us", "To": "eu"}`, 200},
		{"", `{"From": "us", "To": "eu"}`, 401},
		{"another-secret", `{"From": "us", "To": "eu"}`, 401},
		{"shared-secret", `{"From": "us", "To": "ap"}`, 400},
		{"shared-secret", `{"From": "us", "To": "eu", "Asks": [{"Charge": "AAAA"}]}`, 400},
		{"shared-secret", `{"From": "us", "To": "eu", "Steps": [{"Charges": "/////w=="}]}`, 400},
		{"shared-secret", `{`, 400},
	} {
		request, answer := httptest.NewRequest(http.MethodPost, "/v1/region", strings.NewReader(c.body)), httptest.NewRecorder()
		request.Header.Set("Weir-Token", c.token)
		handler.ServeHTTP(answer, request)
		if answer.Code != c.status {
			t.Errorf("%+v: got %d %s", c, answer.Code, answer.Body)
		}
	}
}
