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

// scene is a stretch of the story.
type scene struct {
	news  string
	lasts time.Duration
	// flood is how many more requests a second the noisy tenant sends.
	flood  float64
	outage bool
}

const noisyTenant = "initech"

func story() []scene {
	return []scene{
		{news: "Five tenants browse, search and order.", lasts: 5 * time.Second},
		{
			news:  noisyTenant + " floods the shop. Its limit holds it back, and no one else.",
			lasts: 15 * time.Second,
			flood: 220,
		},
		{
			news:   "The shop fails. The breaker opens, products come from stale copies, and orders wait in the queue.",
			lasts:  12 * time.Second,
			outage: true,
		},
		{news: "The shop is back, and the queue drains.", lasts: 18 * time.Second},
	}
}

const (
	tick = 20 * time.Millisecond
	// maxInFlight keeps a slow machine from piling requests up.
	maxInFlight = 64
)

// crowd sends the tenants' requests.
type crowd struct {
	gateway  string
	client   *http.Client
	inFlight chan struct{}
	sending  sync.WaitGroup
}

func newCrowd(gateway string) *crowd {
	client := &http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{MaxIdleConnsPerHost: maxInFlight}}
	return &crowd{gateway: gateway, client: client, inFlight: make(chan struct{}, maxInFlight)}
}

func (c *crowd) wait() {
	c.sending.Wait()
	c.client.CloseIdleConnections()
}

func (c *crowd) play(ctx context.Context, s scene) *answers {
	seen := &answers{counts: map[string]int{}}
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	rates := map[string]float64{"acme": 32, "globex": 24, noisyTenant: 16 + s.flood, "hooli": 12, "umbrella": 8}
	for end := time.Now().Add(s.lasts); time.Now().Before(end) && ctx.Err() == nil; <-ticker.C {
		for tenant, perSecond := range rates {
			for range int(perSecond*tick.Seconds() + rand.Float64()) {
				select {
				case c.inFlight <- struct{}{}:
					c.sending.Go(func() {
						seen.add(c.send(tenant))
						<-c.inFlight
					})
				default:
				}
			}
		}
	}
	return seen
}

// send says what became of the request.
func (c *crowd) send(tenant string) string {
	method := http.MethodGet
	path := fmt.Sprint("/products/", rand.IntN(30))
	if n := rand.IntN(10); n == 0 {
		method = http.MethodPost
		path = "/orders"
	} else if n < 5 {
		path = "/search"
	}
	request, _ := http.NewRequest(method, c.gateway+path, nil) // its parts are well formed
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

// answers counts a scene's, by what became of them.
type answers struct {
	mu     sync.Mutex
	counts map[string]int
}

func (a *answers) add(what string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.counts[what]++
}

func (a *answers) String() string {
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
	for _, what := range slices.SortedFunc(maps.Keys(a.counts), func(x, y string) int { return a.counts[y] - a.counts[x] }) {
		parts = append(parts, fmt.Sprint(a.counts[what], " ", cmp.Or(words[what], what)))
	}
	return strings.Join(parts, ", ")
}
