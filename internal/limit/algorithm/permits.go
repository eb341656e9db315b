package algorithm

import "slices"

// permitsAdvance drops the permits that have lapsed by now.
func permitsAdvance(c *Counter, now int64) {
	for len(c.Entries) > 0 && c.Entries[0].At <= now {
		c.Entries = c.Entries[1:]
	}
}

// permitsWait returns the time until enough permits have lapsed. A holder may release a permit
// sooner.
func (r *Rule) permitsWait(c *Counter, now, cost int64) int64 {
	if cost > r.Limit {
		return Never
	}
	over := int64(len(c.Entries)) + cost - r.Limit
	if over <= 0 {
		return 0
	}
	return c.Entries[over-1].At - now
}

// permitsTake gives the holder a permit that lapses after the rule's period.
func (r *Rule) permitsTake(c *Counter, now, holder int64) {
	lapses := now + r.Period
	i, _ := search(c.Entries, lapses+1)
	c.Entries = slices.Insert(c.Entries, i, Entry{lapses, holder})
	c.State[expires] = newest(c.Entries)
}

// permitsRelease removes the holder's permit, and reports whether there was one.
func permitsRelease(c *Counter, holder int64) bool {
	i := slices.IndexFunc(c.Entries, func(e Entry) bool { return e.Value == holder })
	if i >= 0 {
		c.Entries = slices.Delete(c.Entries, i, i+1)
	}
	return i >= 0
}

// Renew extends the holder's permit to one period from now, and reports whether the permit was
// still held. A permit that has lapsed stays lost, since another request may have taken its place.
// For other kinds, Renew does nothing and reports true.
func (r *Rule) Renew(c *Counter, now, holder int64) (held bool) {
	if r.Kind != Permits {
		return true
	}
	held = permitsRelease(c, holder)
	if held {
		r.permitsTake(c, now, holder)
	}
	return held
}
