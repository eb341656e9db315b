package algorithm

// A sliding window's counter expires one period after its current window ends.

// slidingAdvance makes the current window the previous one, once the current window has ended.
func (r *Rule) slidingAdvance(s *State, now int64) {
	if now >= s[expires]-r.Period {
		s[expires] += r.Period
		s[previous] = s[used]
		s[used] = 0
	}
}

// slidingUsed returns the current window's usage, plus the share of the previous window's usage
// that still counts. It rounds that share up, which gives the exact verdict against a whole limit.
func (r *Rule) slidingUsed(s *State, now int64) int64 {
	if s[previous] == 0 {
		return s[used]
	}
	overlap := min(s[expires]-r.Period-now, r.Period)
	return s[used] + divideUp(s[previous], overlap, 0, r.Period)
}

// slidingWait returns the time until the weight of older usage has fallen far enough for cost to
// fit.
func (r *Rule) slidingWait(s *State, now, cost int64) int64 {
	if cost > r.Limit {
		return Never
	}
	room := r.Limit - cost
	if r.slidingUsed(s, now) <= room {
		return 0
	}
	if s[used] <= room {
		overlap, _ := divide(room-s[used], r.Period, 0, s[previous])
		return s[expires] - r.Period - overlap - now
	}
	overlap, _ := divide(room, r.Period, 0, s[used])
	return s[expires] - overlap - now
}

// slidingTake charges the current window, and returns the counter's expiry for the receipt.
func (r *Rule) slidingTake(s *State, now, cost int64) int64 {
	if s[expires] == 0 {
		s[expires] = r.WindowEnd(now) + r.Period
	}
	s[used] = min(s[used]+cost, MaxUsed)
	return s[expires]
}

func (r *Rule) slidingReport(s *State, now int64) (remaining, reset int64) {
	switch {
	case s[used] > 0:
		reset = s[expires] - now
	case s[previous] > 0:
		reset = s[expires] - r.Period - now
	}
	return r.Limit - r.slidingUsed(s, now), reset
}
