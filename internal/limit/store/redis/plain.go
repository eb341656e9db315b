package redis

import (
	"math/bits"
	"slices"

	"github.com/tinylib/msgp/msgp"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// Most steps are plain: they have no ticket, and their charges are either all enforced on token
// buckets and fixed windows, or all forced on fixed windows. Such a counter has a level, and a charge
// adds an amount to it unless that would exceed a capacity. For a bucket these are in units of 1/Den.
// plain.lua does just that and reports the levels, and this file works out the outcomes.
//
// The input has termsSize numbers for each distinct pair of a rule and a cost. Then each plain step is
// its count of charges, or runMark plus the length of a run, and for each charge its counter and the
// position of its terms.

const (
	termsSize = 6
	// plainBound is the highest level that plain.lua handles. Its arithmetic is exact up to there.
	plainBound = algorithm.MaxUsed
	// levelDeferred takes the place of a level if plain.lua has left the step to steps.lua.
	levelDeferred = -1
	// clockMargin is how far the clock of Redis may be behind the node's estimate, in microseconds,
	// before a charge on a calendar window is deferred.
	clockMargin = 1e6
)

// plainCharge is a rule's number and a cost.
type plainCharge struct {
	rule int32
	cost int64
}

// plainTerms is how plain.lua applies a plainCharge.
type plainTerms struct {
	plainCharge
	capacity, amount int64
	// from and end say when the terms of a calendar window hold, and are otherwise 0.
	from, end int64
}

// plainSteps is the part of an encoder that handles a call's plain steps.
type plainSteps struct {
	terms   []plainTerms
	indexes map[plainCharge]int
	rules   []terms
	// steps has the plain steps' numbers in the input, and termsOf the index of each of their charges'
	// terms.
	steps, termsOf []int
	// usedBy has, for each counter, 1 plus the index of the last step that uses it, or isHeld.
	usedBy []int
}

// isHeld marks a counter that a step which is not plain has used. The later steps on that counter are
// not plain either, so that they stay behind that step.
const isHeld = -1

// choose sets the slot of each plain step of e, and reports whether there are other steps. about is
// the node's estimate of the time in Redis.
func (p *plainSteps) choose(e *encoder, b *batch, counters int, about int64) (hasOthers bool) {
	p.terms = p.terms[:0]
	clear(p.indexes)
	p.rules = e.rules
	p.steps = p.steps[:0]
	p.termsOf = p.termsOf[:0]
	p.usedBy = slices.Grow(p.usedBy[:0], counters+1)[:counters+1]
	clear(p.usedBy)
	for i := range e.steps {
		sent := &e.steps[i]
		step := &b.steps[sent.index]
		charges := b.charges[step.start:step.end]
		refs := e.refs[sent.firstRef:][:len(charges)]
		isPlain := step.ticket.Action == store.NoTicket && len(charges) > 0
		for j := range charges {
			usedBy := &p.usedBy[e.number(refs[j])]
			isPlain = isPlain && *usedBy != isHeld && *usedBy != i+1 && isPlainCharge(&charges[j].Charge) &&
				charges[j].Mode == charges[0].Mode
			*usedBy = i + 1
		}
		if !isPlain {
			hasOthers = true
			for _, ref := range refs {
				p.usedBy[e.number(ref)] = isHeld
			}
			continue
		}
		sent.slot = replyHeadSize + len(p.termsOf) + 1
		head := len(charges)
		if step.run > 1 {
			head = runMark + step.run
		}
		p.steps = append(p.steps, head)
		for j, ref := range refs {
			index := p.indexOf(plainCharge{ref.rule, charges[j].Cost}, about)
			p.termsOf = append(p.termsOf, index)
			p.steps = append(p.steps, e.number(ref), inputHeadSize+termsSize*index+1)
		}
	}
	return hasOthers
}

func isPlainCharge(c *store.Charge) bool {
	r := c.Rule
	switch {
	case r.Closed || c.Floor != 0 || c.Otherwise || c.Cost == 0:
		return false
	case r.Kind == algorithm.FixedWindow:
		return c.Mode == store.Enforce || c.Mode == store.Force
	}
	return r.Kind == algorithm.TokenBucket && c.Mode == store.Enforce && r.Spare == 0 && r.Limit <= r.Ceiling
}

// indexOf returns the index of a charge's terms, and adds them if they are new.
func (p *plainSteps) indexOf(c plainCharge, about int64) int {
	// Most calls have a few terms, which a linear search finds faster than a map does.
	const scanned = 8
	for i := range min(len(p.terms), scanned) {
		if p.terms[i].plainCharge == c {
			return i
		}
	}
	if len(p.terms) >= scanned {
		if index, ok := p.indexes[c]; ok {
			return index
		}
		if p.indexes == nil {
			p.indexes = map[plainCharge]int{}
		}
		p.indexes[c] = len(p.terms)
	}
	rule := p.rules[c.rule-1]
	r := rule.rule
	t := plainTerms{plainCharge: c, capacity: r.Limit, amount: c.cost}
	if r.Kind == algorithm.TokenBucket {
		t.capacity = productUpTo(r.Limit, r.Den, plainBound)
		t.amount = productUpTo(c.cost, r.Den, plainBound+1)
	} else if r.Calendar != algorithm.Epoch || r.End != 0 {
		t.from = about - clockMargin
		t.end = r.WindowEnd(t.from)
	}
	if rule.mode == store.Force {
		t.capacity = plainBound
	}
	p.terms = append(p.terms, t)
	return len(p.terms) - 1
}

// productUpTo returns a × b, or most if that is less.
func productUpTo(a, b, most int64) int64 {
	if high, low := bits.Mul64(uint64(a), uint64(b)); high == 0 && low < uint64(most) {
		return int64(low)
	}
	return most
}

func (p *plainSteps) termsValues() int { return termsSize * len(p.terms) }

// append appends the terms and the steps.
func (p *plainSteps) append(out []byte) []byte {
	for _, t := range p.terms {
		r := p.rules[t.rule-1].rule
		numbers := [termsSize]int64{t.capacity, t.amount, 0, 0, t.from, t.end}
		if r.Kind == algorithm.TokenBucket {
			numbers = [termsSize]int64{t.capacity, t.amount, r.Den, r.Num}
		} else if t.end == 0 {
			numbers = [termsSize]int64{t.capacity, t.amount, 0, r.Period}
		}
		for _, n := range numbers {
			out = msgp.AppendInt64(out, n)
		}
	}
	for _, n := range p.steps {
		out = msgp.AppendInt(out, n)
	}
	return out
}

// settle sets the outcomes of one plain step's charges, from their counters' levels before the step.
// It advances the levels to those after the step. termsOf has the index of each charge's terms.
func (p *plainSteps) settle(charges []queuedCharge, termsOf []int, levels []int64, now int64) {
	admitted := true
	for i, index := range termsOf {
		admitted = admitted && levels[i]+p.terms[index].amount <= p.terms[index].capacity
	}
	for i, index := range termsOf {
		c := &charges[i]
		t := &p.terms[index]
		before := levels[i]
		if admitted {
			levels[i] += t.amount
		}
		if c.Rule.Kind == algorithm.TokenBucket {
			t.settleBucket(&c.Charge, before, levels[i])
		} else {
			t.settleWindow(&c.Charge, before, levels[i], now)
		}
		c.Outcome.Charged = admitted
		if c.Cost > c.Rule.Limit {
			c.Outcome.Wait = algorithm.Never
		}
	}
}

func (t *plainTerms) settleBucket(c *store.Charge, before, after int64) {
	r := c.Rule
	c.Outcome = store.Outcome{}
	c.Outcome.Remaining = max(r.Limit-(after+r.Den-1)/r.Den, 0)
	c.Outcome.Reset = (after + r.Num - 1) / r.Num
	if over := before + t.amount - t.capacity; over > 0 {
		c.Outcome.Wait = (over + r.Num - 1) / r.Num
	}
}

func (t *plainTerms) settleWindow(c *store.Charge, before, after, now int64) {
	r := c.Rule
	end := t.end
	if end == 0 {
		end = r.WindowEnd(now)
	}
	c.Outcome = store.Outcome{}
	c.Outcome.Remaining = max(r.Limit-after, 0)
	c.Outcome.Reset = end - now
	if before+c.Cost > r.Limit {
		c.Outcome.Wait = end - now
	}
	if c.Mode == store.Force {
		c.Outcome.Excess = max(after-r.Limit, 0)
	}
}
