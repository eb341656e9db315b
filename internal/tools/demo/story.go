package demo

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"
)

// scene is one phase of the demo, with its own traffic.
type scene struct {
	caption  string
	duration time.Duration
	// flood is how many extra requests per second the noisy tenant sends.
	flood  float64
	outage bool
}

const noisyTenant = "initech"

// story returns the scenes in the order in which they play.
func story() []scene {
	return []scene{
		{caption: "Five tenants browse, search and order.", duration: 5 * time.Second},
		{
			caption:  noisyTenant + " floods the shop. Its limit holds it back, and no one else.",
			duration: 15 * time.Second,
			flood:    220,
		},
		{
			caption:  "The shop fails. The breaker opens, products come from stale copies, and orders wait in the queue.",
			duration: 12 * time.Second,
			outage:   true,
		},
		{caption: "The shop is back, and the queue drains.", duration: 18 * time.Second},
	}
}

const (
	tick = 20 * time.Millisecond
	// maxInFlight keeps a slow machine from piling requests up.
	maxInFlight = 64
)

// loadGenerator sends the tenants' requests.
type loadGenerator struct {
	gateway  string
	client   *http.Client
	inFlight chan struct{}
	sending  sync.WaitGroup
}

func newLoadGenerator(gateway string) *loadGenerator {
	client := &http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{MaxIdleConnsPerHost: maxInFlight}}
	return &loadGenerator{gateway: gateway, client: client, inFlight: make(chan struct{}, maxInFlight)}
}

// wait blocks until the requests in flight have ended, and closes the idle connections.
func (c *loadGenerator) wait() {
	c.sending.Wait()
	c.client.CloseIdleConnections()
}

// play sends a scene's traffic, and blocks until the scene is over or ctx ends. It returns the
// counts of the outcomes, to which requests that are still in flight go on adding.
func (c *loadGenerator) play(ctx context.Context, s scene) *outcomeCounts {
	seen := &outcomeCounts{counts: map[string]int{}}
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	rates := map[string]float64{"acme": 32, "globex": 24, noisyTenant: 16 + s.flood, "hooli": 12, "umbrella": 8}
	end := time.Now().Add(s.duration)
	for time.Now().Before(end) && ctx.Err() == nil {
		for tenant, perSecond := range rates {
			// Rounding at random keeps the average rate right.
			for range int(perSecond*tick.Seconds() + rand.Float64()) {
				select {
				case c.inFlight <- struct{}{}:
					c.sending.Go(func() {
						seen.add(c.send(tenant))
						<-c.inFlight
					})
				default: // Too many requests are in flight, so skip this request.
				}
			}
		}
		<-ticker.C
	}
	return seen
}

// send makes one random request as the tenant, and returns a label for its outcome.
func (c *loadGenerator) send(tenant string) string {
	method := http.MethodGet
	path := fmt.Sprint("/products/", rand.IntN(30))
	if n := rand.IntN(10); n == 0 {
		method = http.MethodPost
		path = "/orders"
	} else if n < 5 {
		path = "/search"
	}
	request, _ := http.NewRequest(method, c.gateway+path, nil) // The method and the URL are valid.
	request.Header = http.Header{"X-Tenant": {tenant}, "X-User": {fmt.Sprint("u", 1+rand.IntN(8))}}
	response, err := c.client.Do(request)
	if err != nil {
		return "error"
	}
	defer response.Body.Close()
	_, _ = io.Copy(io.Discard, response.Body)
	if response.StatusCode == http.StatusTooManyRequests {
		return "denied for " + tenant
	}
	return response.Header.Get("Weir-Source")
}

// outcomeCounts counts a scene's requests by outcome. It is safe for concurrent use.
type outcomeCounts struct {
	mu     sync.Mutex
	counts map[string]int
}

func (a *outcomeCounts) add(what string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.counts[what]++
}

// String lists the outcomes in words, most frequent first.
func (a *outcomeCounts) String() string {
	a.mu.Lock()
	defer a.mu.Unlock()
	words := map[string]string{
		"origin": "from the shop",
		"cache":  "from the cache",
		"stale":  "stale",
		"static": "static",
		"queue":  "queued",
		"error":  "failed",
	}
	var parts []string
	byCount := func(x, y string) int { return a.counts[y] - a.counts[x] }
	for _, what := range slices.SortedFunc(maps.Keys(a.counts), byCount) {
		parts = append(parts, fmt.Sprint(a.counts[what], " ", cmp.Or(words[what], what)))
	}
	return strings.Join(parts, ", ")
}
