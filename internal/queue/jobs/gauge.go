package jobs

import (
	"sync"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

// rateWindow is the time over which the rate of draining is measured.
const rateWindow = 10 * time.Second

// gauge estimates the queue's depth between two polls of the broker, from the jobs that this
// process has added and acknowledged since the last poll. If no other process uses the queue, the
// estimate errs on the high side. It is safe for concurrent use.
type gauge struct {
	mu      sync.Mutex
	backlog broker.Backlog
	// adding counts the appends in progress, added those that have succeeded since the last poll
	// began, and settled the jobs acknowledged since the last poll.
	adding, added, settled int64
	samples                []sample
	// recounted is when a full queue last caused an extra poll of the broker.
	recounted time.Time
	// moved counts the jobs that this process has moved to the tail. The broker counts each move as
	// one job added and one ended, which would inflate the rate of draining.
	moved int64
}

// sample is the total number of jobs that had ended at a point in time.
type sample struct {
	at      time.Time
	settled int64
}

// measure replaces the estimate with the backlog that look reads from the broker, and takes a
// sample for the rate of draining.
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

// depth returns the estimated number of queued and running jobs. The caller must hold g.mu.
func (g *gauge) depth() int64 { return g.backlog.Depth + g.adding + g.added - g.settled }

// hasRoom reports whether the depth is below maxDepth, without reserving a place.
func (g *gauge) hasRoom(maxDepth int64) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.depth() < maxDepth
}

// admit reserves a place for one job, and reports false if the queue is full. After true, the
// caller must call end.
func (g *gauge) admit(maxDepth int64) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.depth() >= maxDepth {
		return false
	}
	g.adding++
	return true
}

// wantsRecount reports whether the estimate may be too high, so that the broker should be polled.
// It reports true at most once in pollEvery, so that a flood of refused jobs does not flood the
// broker.
func (g *gauge) wantsRecount() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.added == 0 || time.Since(g.recounted) < pollEvery {
		return false
	}
	g.recounted = time.Now()
	return true
}

// end ends an append that admit allowed. isAdded says whether the job was stored.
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

// read returns the depth at the last poll, and how many jobs have ended per second lately. The rate
// is zero until the samples span a second.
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
