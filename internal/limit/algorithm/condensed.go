package algorithm

import "math"

// Condensed is an approximation of a counter in a third of its size. It may overstate the usage,
// and never understates it as long as the counter's rate stays the same.
type Condensed struct {
	// Expires is the instant from which the counter equals an unused one.
	Expires int64
	// Used and Previous are the usage of the current and the previous window. A bucket needs only
	// Expires.
	Used, Previous float32
}

// The methods below are for the memory store, which holds counters without their rules. They tell
// the algorithms apart by the slots that each algorithm fills.

func (c *Counter) isBucket() bool { return c.State[den] != 0 }

func (c *Counter) isPermits() bool { return len(c.Entries) > 0 && c.State[used] == 0 }

// IsNote reports whether the counter is of the kind Note, which stores a versioned text instead of
// usage.
func (c *Counter) IsNote() bool { return len(c.Entries) > 0 && c.State[textSize] != 0 }

// Amount returns roughly how much of the counter is in use at the instant now, in the counter's
// unit.
func (c *Counter) Amount(now int64) int64 {
	switch {
	case c.isBucket() && c.State[num] > 0 && c.State[den] > 0:
		return levelOf(&c.State, now).whole
	case c.isPermits():
		return int64(len(c.Entries))
	}
	return c.State[used] + c.State[previous]
}

// Condense returns the counter's condensed form, which Rule.Expand reverses. It reports false for a
// concurrency limit's permits, which mean nothing without their holders.
func (c *Counter) Condense() (Condensed, bool) {
	switch {
	case c.isBucket():
		return Condensed{Expires: c.State[emptyAt]}, true
	case c.isPermits():
		return Condensed{}, false
	}
	return Condensed{c.State[expires], roundUp(c.State[used]), roundUp(c.State[previous])}, true
}

// roundUp returns the smallest float32 that is at least n.
func roundUp(n int64) float32 {
	rounded := float32(n)
	if int64(rounded) < n {
		return math.Nextafter32(rounded, math.MaxFloat32)
	}
	return rounded
}
