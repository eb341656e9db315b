package region

import (
	"sync/atomic"
	"time"
)

// storeClock follows the store's, on which loans lapse.
type storeClock struct {
	start  time.Time
	offset atomic.Int64
}

func (c *storeClock) now() int64 { return c.offset.Load() + time.Since(c.start).Microseconds() }

func (c *storeClock) set(now int64) { c.offset.Store(now - time.Since(c.start).Microseconds()) }
