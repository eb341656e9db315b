package jobs

import (
	"sync"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

// rateWindow is the time over which the rate of draining is measured.
const rateWindow = 10 * time.Second

// gauge keeps the depth between two looks at the broker, by what this process has
// added and settled since. For one process it errs on the high side.
type gauge struct {
	mu      sync.Mutex
	backlog broker.Backlog
	// adding is the appends in progress, and added those that have ended since the last look began.
	adding, added, settled int64
	samples                []sample
	recounted              time.Time
	// moved counts this process's moves, which the broker takes for jobs that came and ended.
	moved int64
}

type sample struct {
	at      time.Time
	settled int64
}

func (g *gauge) measure(isPaused bool, look func() (broker.Backlog, error)) error {
	g.mu.Lock()
	before := g.added
	g.mu.Unlock()
	backlog, err := look()
	if err != nil {
		return err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	// Time in which the queue was paused or empty says nothing about how fast it drains.
	if isPaused || g.backlog.Depth == 0 {
		g.samples = nil
	}
	g.backlog = backlog
	g.added -= before
	g.settled = 0
	g.samples = append(g.samples, sample{time.Now(), backlog.Appended - backlog.Depth - g.moved})
	for time.Since(g.samples[0].at) > rateWindow {
		g.samples = g.samples[1:]
	}
	return nil
}

// depth needs the lock.
func (g *gauge) depth() int64 { return g.backlog.Depth + g.adding + g.added - g.settled }

// hasRoom reports what admit would, and takes no place.
func (g *gauge) hasRoom(maxDepth int64) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.depth() < maxDepth
}

// admit must be followed by end, if it succeeds.
func (g *gauge) admit(maxDepth int64) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.depth() >= maxDepth {
		return false
	}
	g.adding++
	return true
}

// wantsRecount says that the depth may be too high, and spares the broker a look for each refusal of a flood.
func (g *gauge) wantsRecount() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.added == 0 || time.Since(g.recounted) < pollEvery {
		return false
	}
	g.recounted = time.Now()
	return true
}

func (g *gauge) end(isAdded bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.adding--
	if isAdded {
		g.added++
	}
}

func (g *gauge) noteSettled() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.settled++
}

func (g *gauge) noteMoved() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.moved++
}

// read gives a rate of zero until it has a second to go by.
func (g *gauge) read() (depth int64, perSecond float64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.samples) > 0 {
		first := g.samples[0]
		last := g.samples[len(g.samples)-1]
		if span := last.at.Sub(first.at); span >= time.Second {
			perSecond = float64(max(last.settled-first.settled, 0)) / span.Seconds()
		}
	}
	return g.backlog.Depth, perSecond
}
