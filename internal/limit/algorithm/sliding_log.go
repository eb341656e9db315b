package algorithm

import (
	"cmp"
	"slices"
)

// MaxLogEntries is the most entries that a sliding log holds. A further admission is merged into
// the newest entry, and the merged cost expires with that admission: later than exact, but never
// sooner.
const MaxLogEntries = 10_000

// logAdvance drops the entries that are a whole period old.
func (r *Rule) logAdvance(c *Counter, now int64) {
	for len(c.Entries) > 0 && c.Entries[0].At+r.Period <= now {
		c.State[used] -= c.Entries[0].Value
		c.Entries = c.Entries[1:]
	}
}

// logWait returns the time until enough of the oldest entries have expired for cost to fit.
func (r *Rule) logWait(c *Counter, now, cost int64) int64 {
	if cost > r.Limit {
		return Never
	}
	over := c.State[used] + cost - r.Limit
	if over <= 0 {
		return 0
	}
	for _, entry := range c.Entries {
		over -= entry.Value
		if over <= 0 {
			return entry.At + r.Period - now
		}
	}
	return Never
}

// logTake records an admission, and returns the instant of its entry for the receipt.
func (r *Rule) logTake(c *Counter, now, cost int64) int64 {
	cost = min(cost, MaxUsed-c.State[used])
	if cost == 0 {
		return 0
	}
	last := newest(c.Entries)
	at := max(now, last)
	n := len(c.Entries)
	if at == last || n >= MaxLogEntries {
		c.Entries[n-1] = Entry{at, c.Entries[n-1].Value + cost}
	} else {
		c.Entries = append(c.Entries, Entry{at, cost})
	}
	c.State[expires] = at + r.Period
	c.State[used] += cost
	return at
}

// logRefund takes up to amount off the entry whose instant is at, if the entry is still in the log.
func (r *Rule) logRefund(c *Counter, amount, at int64) {
	i, found := search(c.Entries, at)
	if !found {
		return
	}
	amount = min(amount, c.Entries[i].Value)
	c.State[used] -= amount
	c.Entries[i].Value -= amount
	if c.Entries[i].Value == 0 {
		c.Entries = slices.Delete(c.Entries, i, i+1)
		c.State[expires] = max(newest(c.Entries)+r.Period, 0)
	}
}

// search returns the index of the first entry at or after an instant, and whether that entry is
// exactly at it.
func search(entries []Entry, at int64) (int, bool) {
	return slices.BinarySearchFunc(entries, at, func(e Entry, at int64) int { return cmp.Compare(e.At, at) })
}
