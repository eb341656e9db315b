package region

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// When a policy edits the shares, what other regions used under their old shares still counts. So
// a raised share must wait, or the regions together would exceed the limit:
//
//   - A fixed window keeps all the old shares until the window ends. Loans still move allowance.
//   - A bucket's lowered share applies at once. A raised share applies when the other regions'
//     buckets have drained.
//
// Each region records its shares in a note in its own store, for nodes that start later. An edit
// that adds or removes a region applies at once: a new region has no record, and the usage of a
// lost region cannot be known.

// These times are in microseconds.
const (
	// editSpread is how much sooner or later another region may learn of an edit of the shares.
	editSpread = 5 * second
	// recordLife is how long the record of the shares outlasts the limit's period if no node renews
	// it.
	recordLife = 7 * 24 * 3600 * second
)

const (
	// recordTimeout bounds how long SetPolicy waits for the store.
	recordTimeout = 250 * time.Millisecond
	// recordEvery is how often a node checks whether it must retry or renew the stored record of a
	// limit's shares.
	recordEvery = time.Second
)

// allotment holds each region's configured share of a limit, and says when an edit of this region's
// share takes effect. It is immutable once stored in a split.
type allotment struct {
	shares map[string]int64
	// before is this region's share until the edit takes effect. The edit takes effect at the
	// instant from, plus a delay for the other regions to drain. fills is that delay, in millionths
	// of the time that the whole limit's bucket takes to refill.
	before, from, fills int64

	// renewAt is when to write the allotment to the store again. It is 0 if the allotment has yet
	// to be compared with the stored one.
	renewAt int64
}

// share returns the region's configured share now, for a counter with that rule. region must be
// this node's own.
func (a *allotment) share(region string, rule *algorithm.Rule, now int64) int64 {
	if a.isPending(rule, now) {
		return a.before
	}
	return a.shares[region]
}

// isPending reports whether the last edit has yet to take effect for a counter with that rule.
func (a *allotment) isPending(rule *algorithm.Rule, now int64) bool {
	if now < a.from {
		return true
	}
	return a.fills > 0 && float64(now-a.from)*rule.PerSecond()/second < float64(rule.Limit+1)*float64(a.fills)/whole
}

// editedTo returns the allotment that replaces the receiver when the policy changes to the given
// shares.
func (a *allotment) editedTo(shares map[string]int64, region string, rule *algorithm.Rule, now int64) *allotment {
	if maps.Equal(a.shares, shares) {
		return a
	}
	next := &allotment{shares: shares}
	if !slices.Equal(regionsOf(a.shares), regionsOf(shares)) {
		return next
	}
	next.before = a.share(region, rule, now)
	isRaised := shares[region] > next.before
	switch {
	case rule.Closed:
	case rule.Kind == algorithm.FixedWindow && isRaised:
		next.from = rule.WindowEnd(now + editSpread)
	case rule.Kind == algorithm.FixedWindow:
		next.from = rule.WindowEnd(now - editSpread)
	case isRaised:
		next.from = now + editSpread
		for other, share := range shares {
			next.fills = max(next.fills, (a.shares[other]-share)*whole/max(share, 1))
		}
		if a.isPending(rule, now) {
			next.fills += a.fills
		}
	}
	return next
}

// regionsOf returns the sorted names of the regions whose share is not zero.
func regionsOf(shares map[string]int64) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(shares)), func(region string) bool { return shares[region] == 0 })
}

// text encodes the allotment for the store. The encoding is a stored format.
func (a *allotment) text() string {
	b := binenc.Ints(nil, a.before, a.from, a.fills)
	for _, region := range slices.Sorted(maps.Keys(a.shares)) {
		b = binenc.Ints(binenc.Text(b, region), a.shares[region])
	}
	return string(b)
}

// readAllotment decodes the result of allotment.text. It returns nil if the text is empty or
// damaged.
func readAllotment(text string) *allotment {
	r := binenc.NewReader([]byte(text))
	a := &allotment{shares: map[string]int64{}, before: r.Int(), from: r.Int(), fills: r.Int()}
	for r.More() {
		region := string(r.Text())
		a.shares[region] = r.Int()
	}
	if r.Failed() || a.before < 0 || a.before > whole {
		return nil
	}
	return a
}

// keepRecords writes to the store the shares that SetPolicy could not record, and renews the
// records that are getting old, until ctx ends.
func (s *Store) keepRecords(ctx context.Context) {
	ticker := time.NewTicker(recordEvery)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			s.recordShares(ctx, *s.splits.Load())
		}
	}
}

// recordShares stores each allotment that is due. It stops at the first error, since the store is
// then unlikely to take the others.
func (s *Store) recordShares(ctx context.Context, splits map[uint64]*split) {
	for _, sp := range splits {
		if sp.allotted.Load().renewAt <= s.clock.now() && s.record(ctx, sp) != nil {
			return
		}
	}
}

// record reads the limit's shares as the region's other nodes have stored them, applies this node's
// edit of the shares unless those nodes already have, and stores the result. It blocks for two
// calls to the store.
func (s *Store) record(ctx context.Context, sp *split) error {
	// The record is a versioned text, whose version is never 1. So the version check fails, and the
	// store returns the text.
	step := &store.Step{
		Charges: []store.Charge{
			{Table: sp.record, Rule: &algorithm.Rule{Kind: algorithm.Note, Limit: 1}, Mode: store.Peek},
		},
	}
	if err := s.local.Apply(ctx, step); err != nil {
		return err
	}
	s.clock.set(step.Now)
	note := &step.Charges[0]
	next := *sp.allotted.Load()
	if recorded := readAllotment(note.Outcome.Note); recorded != nil {
		next = *recorded.editedTo(sp.shares, s.name, sp.rule, step.Now)
	}
	sp.allotted.Store(new(next))

	note.Rule = &algorithm.Rule{
		Kind:   algorithm.Note,
		Limit:  note.Outcome.Remaining,
		Period: sp.rule.Period + recordLife,
		Text:   next.text(),
	}
	note.Mode = store.Enforce
	note.Cost = 1
	// If another node has written meanwhile, this write is refused, and the next try starts over.
	if err := s.local.Apply(ctx, step); err != nil || !step.Admitted() {
		return err
	}
	next.renewAt = step.Now + recordLife/8
	sp.allotted.Store(&next)
	return nil
}
