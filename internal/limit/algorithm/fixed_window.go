package algorithm

// fixedEnd returns the end of the current window. It prefers the end that the counter has stored,
// because the clock may step back.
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

// fixedTake charges a fixed window, and returns the window's expiry for the receipt.
func (r *Rule) fixedTake(s *State, now, cost int64) int64 {
	s[expires] = r.fixedEnd(s, now)
	s[used] = min(s[used]+cost, MaxUsed)
	return s[expires]
}

// WindowReceipt rebuilds the receipt of a charge that a fixed or sliding window took at an instant.
// It reports false for any other kind, whose receipt depends on the counter.
func (r *Rule) WindowReceipt(at, cost int64) (receipt Receipt, ok bool) {
	if r.Kind != FixedWindow && r.Kind != SlidingWindow {
		return Receipt{}, false
	}
	receipt = Receipt{At: at, Cost: cost, Mark: r.WindowEnd(at)}
	if r.Kind == SlidingWindow {
		receipt.Mark += r.Period
	}
	return receipt, true
}

// windowRefund gives amount back to the window that was charged, if that window still counts.
// charged is the counter's expiry at the time of the charge.
func (r *Rule) windowRefund(s *State, amount, charged int64) {
	switch {
	case charged == s[expires]:
		s[used] = max(s[used]-amount, 0)
	case r.Kind == SlidingWindow && charged == s[expires]-r.Period:
		s[previous] = max(s[previous]-amount, 0)
	}
}

// Excess returns how far a fixed window's usage is beyond its limit. It returns 0 for other kinds
// and for a closed rule.
func (r *Rule) Excess(c *Counter) int64 {
	if r.Kind != FixedWindow || r.Closed {
		return 0
	}
	return max(c.State[used]-r.Limit, 0)
}
