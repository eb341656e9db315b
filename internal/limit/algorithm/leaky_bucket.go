package algorithm

// A leaky bucket's next free turn is the instant at which it is empty.

// leakyWait returns the time until a caller would be delayed by no more than the rule's Period. It
// refuses a cost above Limit, which would hold back the callers after it for too long. A Limit of
// 0, which a stored ticket or another region may have, allows any cost.
func (r *Rule) leakyWait(s *State, now, cost int64) int64 {
	if cost > r.Ceiling || cost > r.Limit && r.Limit > 0 {
		return Never
	}
	return max(s[emptyAt]-now-r.Period, 0)
}

// leakyTurn returns the delay until the next free turn. A new rate applies from that turn on, since
// earlier callers already have their turns.
func (r *Rule) leakyTurn(s *State, now int64) int64 {
	if !r.sameRate(s) {
		s[early] = 0
		s[num], s[den] = r.Num, r.Den
	}
	return max(s[emptyAt]-now, 0)
}

// leakyRemaining returns how many more requests of cost 1 the bucket admits now, each with a delay
// of at most the rule's Period.
func (r *Rule) leakyRemaining(s *State, now int64) int64 {
	queued := max(s[emptyAt]-now, 0)
	if queued > r.Period {
		return 0
	}
	var head int64
	if queued > 0 && r.sameRate(s) {
		head = s[early]
	}
	turns, _ := divide(r.Period-queued, r.Num, head, r.Den)
	return min(turns+1, MaxAmount)
}
