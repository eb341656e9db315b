package weirhttp

import (
	"maps"
	"net/http"
	"strconv"
	"sync"
	"time"
)

const (
	maxHosts     = 10_000
	retryReserve = 10
	// longestPause keeps one mistaken Retry-After from ending all calls for good.
	longestPause = 24 * time.Hour
)

// hosts is what a transport remembers of those that it calls.
type hosts struct {
	mu     sync.Mutex
	byName map[string]*host
}

type host struct {
	mu          sync.Mutex
	pausedUntil time.Time
	// spent is how much of the retry reserve is gone.
	spent float64
}

func (hs *hosts) get(name string) *host {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	if h := hs.byName[name]; h != nil {
		return h
	}
	if len(hs.byName) >= maxHosts {
		maps.DeleteFunc(hs.byName, func(_ string, h *host) bool { return h.pause() <= 0 })
	}
	if len(hs.byName) >= maxHosts || hs.byName == nil {
		hs.byName = map[string]*host{}
	}
	hs.byName[name] = &host{}
	return hs.byName[name]
}

func (h *host) earn(retries float64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.spent = max(h.spent-retries, 0)
}

func (h *host) spend() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.spent+1 > retryReserve {
		return false
	}
	h.spent++
	return true
}

func (h *host) pause() time.Duration {
	h.mu.Lock()
	defer h.mu.Unlock()
	return time.Until(h.pausedUntil)
}

// heed notes the pause that a response asks for, and returns it.
func (h *host) heed(response *http.Response) time.Duration {
	if response == nil || !mayPass(response) {
		return 0
	}
	asked := retryAfter(response.Header)
	h.mu.Lock()
	defer h.mu.Unlock()
	if until := time.Now().Add(asked); until.After(h.pausedUntil) {
		h.pausedUntil = until
	}
	return asked
}

// retryAfter reads a date by the server's own clock, where it has given that.
func retryAfter(header http.Header) time.Duration {
	text := header.Get("Retry-After")
	if seconds, err := strconv.ParseFloat(text, 64); err == nil && seconds > 0 {
		return time.Duration(min(seconds, longestPause.Seconds()) * float64(time.Second))
	}
	then, err := http.ParseTime(text)
	if err != nil {
		return 0
	}
	now, err := http.ParseTime(header.Get("Date"))
	if err != nil {
		now = time.Now()
	}
	return min(max(then.Sub(now), 0), longestPause)
}
