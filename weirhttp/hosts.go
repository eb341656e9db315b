package weirhttp

import (
	"maps"
	"net/http"
	"strconv"
	"sync"
	"time"
)

const (
	// maxHosts is the most hosts whose state a transport keeps.
	maxHosts = 10_000
	// retryReserve is the size of a host's retry budget when it is full.
	retryReserve = 10
	// maxRetryAfter caps a Retry-After, so that one mistaken header cannot stop all calls for good.
	maxRetryAfter = 24 * time.Hour
)

// hostTable holds a transport's state for each host that it calls. It is safe for concurrent use.
type hostTable struct {
	mu     sync.Mutex
	byName map[string]*hostState
}

// hostState is the retry budget of one host, and the pause that it has asked for with Retry-After.
// It is safe for concurrent use.
type hostState struct {
	mu          sync.Mutex
	pausedUntil time.Time
	// spent is how much of the retry budget is used, from 0 to retryReserve.
	spent float64
}

// get returns the state of the named host, creating it if needed. If the table is full, get first
// drops the hosts that are not paused, and then all hosts if that made no room.
func (hs *hostTable) get(name string) *hostState {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	if h := hs.byName[name]; h != nil {
		return h
	}
	if len(hs.byName) >= maxHosts {
		maps.DeleteFunc(hs.byName, func(_ string, h *hostState) bool { return h.pauseLeft() <= 0 })
	}
	if len(hs.byName) >= maxHosts || hs.byName == nil {
		hs.byName = map[string]*hostState{}
	}
	hs.byName[name] = &hostState{}
	return hs.byName[name]
}

// earnRetries adds retries to the host's retry budget, up to retryReserve.
func (h *hostState) earnRetries(retries float64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.spent = max(h.spent-retries, 0)
}

// spendRetry takes one retry from the host's retry budget, and reports whether there was one to
// take.
func (h *hostState) spendRetry() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.spent+1 > retryReserve {
		return false
	}
	h.spent++
	return true
}

// pauseLeft returns how long calls to the host must still wait. It is zero or negative if the host
// is not paused.
func (h *hostState) pauseLeft() time.Duration {
	h.mu.Lock()
	defer h.mu.Unlock()
	return time.Until(h.pausedUntil)
}

// noteRetryAfter pauses the host for the Retry-After of a transient failure, and returns that
// duration. It never shortens a pause. For any other response, or a nil one, it returns 0.
func (h *hostState) noteRetryAfter(response *http.Response) time.Duration {
	if response == nil || !isTransient(response) {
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

// retryAfter returns the duration in a Retry-After header, or 0 if there is no valid one. A date is
// measured from the response's Date header if there is one, since the server's clock may differ
// from ours.
func retryAfter(header http.Header) time.Duration {
	text := header.Get("Retry-After")
	if seconds, err := strconv.ParseFloat(text, 64); err == nil && seconds > 0 {
		return time.Duration(min(seconds, maxRetryAfter.Seconds()) * float64(time.Second))
	}
	then, err := http.ParseTime(text)
	if err != nil {
		return 0
	}
	now, err := http.ParseTime(header.Get("Date"))
	if err != nil {
		now = time.Now()
	}
	return min(max(then.Sub(now), 0), maxRetryAfter)
}
