package algorithm

// fixedEnd trusts the counter's window over the clock, which may step back.
func (r *Rule) fixedEnd(s *State, now int64) int64 {
	if s[expires] != 0 {
		return s[expires]
	}
	return r.WindowEnd(now)
}

func (r *Rule) fixedWait(s *State, now, cost int64) int64 {
	if cost > r.Limit {
		return Never
	}
	if s[used]+cost <= r.Limit {
		return 0
	}
	return s[expires] - now
}

func (r *Rule) fixedTake(s *State, now, cost int64) int64 {
	s[expires] = r.fixedEnd(s, now)
	s[used] = min(s[used]+cost, MaxUsed)
	return s[expires]
}

// windowRefund returns amount to the window that was charged, if it still counts.
func (r *Rule) windowRefund(s *State, amount, charged int64) {
	switch {
	case charged == s[expires]:
		s[used] = max(s[used]-amount, 0)
	case r.Kind == SlidingWindow && charged == s[expires]-r.Period:
		s[previous] = max(s[previous]-amount, 0)
	}
}

// Excess is how far a fixed window is beyond its limit. Other kinds give 0.
func (r *Rule) Excess(c *Counter) int64 {
	if r.Kind != FixedWindow || r.Closed {
		return 0
	}
	return max(c.State[used]-r.Limit, 0)
}
