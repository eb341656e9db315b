package region

import (
	"sync/atomic"
	"time"
)

// storeClock estimates the time on the local store's clock, by which loans lapse. It is safe for
// concurrent use.
type storeClock struct {
	start  time.Time
	offset atomic.Int64
}

func (c *storeClock) now() int64 { return c.offset.Load() + time.Since(c.start).Microseconds() }

func (c *storeClock) set(now int64) { c.offset.Store(now - time.Since(c.start).Microseconds()) }
