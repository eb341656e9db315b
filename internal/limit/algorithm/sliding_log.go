package algorithm

import (
	"cmp"
	"slices"
)

// MaxLogEntries bounds a sliding log. A further admission joins the newest
// entry, whose cost then expires with it: later than exact, never sooner.
const MaxLogEntries = 10_000

func (r *Rule) logAdvance(c *Counter, now int64) {
	for len(c.Entries) > 0 && c.Entries[0].At+r.Period <= now {
		c.State[used] -= c.Entries[0].Value
		c.Entries = c.Entries[1:]
	}
}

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

func search(entries []Entry, at int64) (int, bool) {
	return slices.BinarySearchFunc(entries, at, func(e Entry, at int64) int { return cmp.Compare(e.At, at) })
}
