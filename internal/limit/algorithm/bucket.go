package algorithm

// RefundWrap is the modulus of a bucket's running total of refunds.
const RefundWrap = 1 << 51

// NewBucket returns a bucket's rule that drains amount in every period. The rule is closed if
// amount is 0. The caller then sets Limit, and for a leaky bucket Period.
func NewBucket(kind Kind, amount, period int64) Rule {
	if amount == 0 {
		return Rule{Kind: kind, Closed: true}
	}
	common := gcd(amount, period)
	rule := Rule{Kind: kind, Num: amount / common, Den: period / common}
	rule.Ceiling, _ = rule.Drained(horizon)
	rule.Ceiling = min(rule.Ceiling, MaxUsed)
	return rule
}

// Drained returns how much a bucket drains in a span of time, which is whole + spare/Den.
func (r *Rule) Drained(span int64) (whole, spare int64) {
	return divide(span, r.Num, 0, r.Den)
}

// sameRate reports whether the bucket was last charged at the rule's rate.
func (r *Rule) sameRate(s *State) bool { return s[num] == r.Num && s[den] == r.Den }

// levelOf returns how much usage a bucket holds at the instant now.
func levelOf(s *State, now int64) level {
	if s[emptyAt] <= now {
		return level{}
	}
	whole, part := divide(s[emptyAt]-now-1, s[num], s[num]-s[early], s[den])
	return level{whole, part}
}

// setLevel stores a level in a bucket, as the instant at which that level will have drained.
func setLevel(s *State, now int64, l level) {
	span, rest := divide(l.whole, s[den], l.part, s[num])
	s[emptyAt] = now + span
	s[early] = 0
	if rest > 0 {
		s[emptyAt]++
		s[early] = s[num] - rest
	}
}

// noteRate runs before a charge, and handles a change of the bucket's rate. A refund knows only the
// rate of its own charge and the latest rate, so it would miss what drained at a faster rate in
// between. When the rate falls, noteRate therefore voids the refunds of all earlier charges. It
// does so by storing a fence in the refunded slot: RefundWrap plus the instant by which those
// charges have drained anyway.
func (r *Rule) noteRate(s *State, now int64) {
	if s[refunded] >= RefundWrap && s[refunded]-RefundWrap <= now {
		s[refunded] = 1
	}
	switch {
	case s[expires] == 0 || r.sameRate(s):
	case float64(r.Num)/float64(r.Den) < float64(s[num])/float64(s[den]):
		s[refunded] = max(s[refunded], RefundWrap+s[expires]) + 1
	default:
		// A total of refunds above zero keeps fill from moving the expiry earlier.
		s[refunded] = max(s[refunded], 1)
	}
}

// fill adds cost to the bucket, switches the bucket to the rule's rate, and returns the whole part
// of the new level.
func (r *Rule) fill(s *State, now, cost int64) int64 {
	l := levelOf(s, now)
	if l.part > 0 && s[den] != r.Den {
		// Rounding up costs at most a microsecond of refill.
		l.part = divideUp(l.part, r.Den, 0, s[den])
		if l.part == r.Den {
			l = level{l.whole + 1, 0}
		}
	}
	l.whole += cost
	if l.whole >= r.Ceiling {
		l = level{r.Ceiling, 0}
	}
	s[num], s[den] = r.Num, r.Den
	setLevel(s, now, l)
	// Once there are refunds, the expiry never moves earlier: their total must outlive every charge
	// that was made before them.
	if s[refunded] == 0 || s[expires] < s[emptyAt] {
		s[expires] = s[emptyAt]
	}
	return l.whole
}

// bucketRefund gives back the part of a charge that has not drained yet. It treats the bucket as a
// FIFO queue: a charge starts to drain only once the usage ahead of it has drained or been
// refunded. It cannot tell which charges the later refunds belonged to, so it assumes that all were
// ahead of this charge.
func (r *Rule) bucketRefund(s *State, now, amount int64, receipt Receipt) {
	fenced := s[refunded] >= RefundWrap
	if fenced && receipt.Refunded != s[refunded] {
		return
	}
	elapsed := max(now-receipt.At, 0)
	var drained level
	drained.whole, drained.part = divide(elapsed, s[num], 0, s[den])
	if !r.Closed && !r.sameRate(s) {
		atOldRate := level{whole: divideUp(elapsed, r.Num, 0, r.Den)}
		if drained.less(atOldRate) {
			drained = atOldRate
		}
	}
	since := (s[refunded] - receipt.Refunded + RefundWrap) % RefundWrap
	if receipt.Refunded >= RefundWrap {
		since = receipt.Mark // no total of refunds was kept while the fence stood
	}
	back := level{whole: max(receipt.Cost, receipt.Mark-since)}.minus(drained, s[den])
	if back.whole >= amount {
		back = level{whole: amount}
	}
	if back == (level{}) {
		return
	}
	setLevel(s, now, levelOf(s, now).minus(back, s[den]))
	if !fenced {
		s[refunded] = (s[refunded] + back.whole + min(back.part, 1)) % RefundWrap
	}
}
