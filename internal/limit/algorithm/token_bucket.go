package algorithm

import "math/bits"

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
// two divisions at most, if the cost fits and the bucket's rate has not changed. In any other case it
// charges nothing and reports that it is not done, and the caller must use those methods.
func (r *Rule) Spend(s *State, now, cost int64) (remaining, reset int64, done bool) {
	if r.Kind != TokenBucket || r.Closed || r.Spare != 0 || cost == 0 || s[refunded] >= RefundWrap ||
		now < s[expires] && !r.sameRate(s) {
		return 0, 0, false
	}
	if now >= s[expires] {
		*s = State{}
	}
	// The level is kept in units of 1/Den here, which takes one word unless the bucket is vast.
	// Each term stays below 2^61, so that their sum can be rounded up without overflow.
	drainHigh, drain := bits.Mul64(uint64(max(s[emptyAt]-now, 0)), uint64(r.Num))
	costHigh, added := bits.Mul64(uint64(cost), uint64(r.Den))
	if drainHigh|costHigh|(drain|added)>>61 != 0 {
		return 0, 0, false
	}
	level := int64(added)
	if drain > 0 {
		level += int64(drain) - s[early]
	}
	used := (level + r.Den - 1) / r.Den
	if used > min(r.Limit, r.Ceiling) {
		return 0, 0, false
	}
	span := level
	if r.Num > 1 {
		span = (level + r.Num - 1) / r.Num
	}
	s[num], s[den] = r.Num, r.Den
	s[emptyAt], s[early] = now+span, span*r.Num-level
	s[expires] = max(s[expires], s[emptyAt])
	return r.Limit - used, span, true
}
