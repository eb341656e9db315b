package algorithm

// room returns the most usage that the bucket can hold and still admit cost: the burst minus cost.
// The result's fractional part is over s[den], the denominator stored in the counter, which can
// differ from r.Den after a change of rate.
func (r *Rule) room(s *State, cost int64) level {
	room := level{r.Limit - cost, r.Spare}
	if room.part > 0 && s[den] != r.Den {
		room.part, _ = divide(r.Spare, s[den], 0, r.Den)
	}
	return room
}

func (r *Rule) tokenWait(s *State, now, cost int64) int64 {
	if cost > r.Limit {
		return Never
	}
	over := levelOf(s, now).minus(r.room(s, cost), s[den])
	if over == (level{}) {
		return 0
	}
	return divideUp(over.whole, s[den], over.part, s[num])
}

func (r *Rule) tokenRemaining(s *State, now int64) int64 {
	return r.room(s, 0).minus(levelOf(s, now), s[den]).whole
}

// Spend is the fast path of a token bucket. It does the work of Advance, Wait, Take and Report with
// half their divisions, if the bucket has room to spare and its rate has not changed. In any other
// case it charges nothing and reports that it is not done, and the caller must use those methods.
func (r *Rule) Spend(s *State, now, cost int64) (remaining, reset int64, done bool) {
	if r.Kind != TokenBucket || r.Closed || r.Spare != 0 || cost == 0 || s[refunded] >= RefundWrap ||
		now < s[expires] && !r.sameRate(s) {
		return 0, 0, false
	}
	if now >= s[expires] {
		*s = State{}
	}
	l := levelOf(s, now)
	l.whole += cost
	if l.whole >= min(r.Limit, r.Ceiling) {
		return 0, 0, false
	}
	s[num], s[den] = r.Num, r.Den
	setLevel(s, now, l)
	s[expires] = max(s[expires], s[emptyAt])
	return r.Limit - l.whole - min(l.part, 1), s[emptyAt] - now, true
}
