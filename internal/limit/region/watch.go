package region

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// maxWatched is the most counters that a node watches.
	maxWatched = 8192
	// maxWatchedNotShort is the size beyond which the watch list accepts only counters that are
	// running out of this region's share.
	maxWatchedNotShort = 512
	// shortFor is how long a counter is included in every trade after it has nearly run out of this
	// region's share. Other counters are included once in each such interval.
	shortFor = 2 * time.Second
	// forgetAfter is how long a counter stays on the list after its last charge. It leaves time to
	// return a loan once demand has ended.
	forgetAfter = 15 * time.Second
	// evictionSample is how many counters a full list looks at, to drop the one charged longest
	// ago.
	evictionSample = 8
)

// watchList tracks the counters of split limits that this node has charged lately. The node borrows
// and returns shares only for these counters. It is safe for concurrent use.
type watchList struct {
	mu      sync.Mutex
	entries map[store.Counter]*watched
}

// watched is one counter on the watch list.
type watched struct {
	charge store.Charge
	// seen is when the counter was last charged, and short is when it last nearly ran out of this
	// region's share.
	seen, short time.Time
	// costSince is when charge.Cost, the largest recent cost, was requested.
	costSince time.Time
	// charges counts the charges since the counter joined the list.
	charges int64
	// own is this region's usage, demand and loans as of the last trade, or nil.
	own   *position
	peers map[string]report
}

// report is what another region last said about a watched counter.
type report struct {
	asked, heard time.Time
	offer        offer
	// charges is the value of watched.charges when the region was last asked.
	charges int64
}

// add records a charge on a counter, and adds the counter to the list if there is room. short says
// that the counter has nearly run out of this region's share, which always earns it a place.
func (w *watchList) add(c *store.Charge, short bool) {
	now := time.Now()
	w.mu.Lock()
	defer w.mu.Unlock()
	e := w.entries[c.Counter()]
	if e == nil {
		if !short && len(w.entries) >= maxWatchedNotShort {
			return
		}
		if len(w.entries) >= maxWatched {
			w.evict()
		}
		if w.entries == nil {
			w.entries = map[store.Counter]*watched{}
		}
		e = &watched{charge: store.Charge{Table: c.Table, Key: c.Key}, peers: map[string]report{}}
		w.entries[c.Counter()] = e
	}
	e.charge.Rule = c.Rule
	e.seen = now
	e.charges++
	if short {
		e.short = now
	}
	if c.Cost >= e.charge.Cost || now.Sub(e.costSince) > shortFor {
		e.charge.Cost = c.Cost
		e.costSince = now
	}
}

// evict drops the counter that was charged longest ago, among a small sample.
func (w *watchList) evict() {
	var coldest *watched
	looked := 0
	for _, e := range w.entries {
		if coldest == nil || e.seen.Before(coldest.seen) {
			coldest = e
		}
		looked++
		if looked == evictionSample {
			break
		}
	}
	delete(w.entries, coldest.charge.Counter())
}

// urgency ranks a counter for the next trade with the region. It grows with the charges since the
// region was last asked, and also with time, so that a quiet counter gets its turn too.
func (e *watched) urgency(region string, now time.Time) float64 {
	r := e.peers[region]
	return float64(1+e.charges-r.charges) * min(now.Sub(r.asked), forgetAfter).Seconds()
}

// largestCost returns the largest recent cost on the counter, or 0 if it is not watched.
func (w *watchList) largestCost(name store.Counter) int64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	if e := w.entries[name]; e != nil {
		return e.charge.Cost
	}
	return 0
}

// due returns the counters to ask the region about now, and marks them as asked. If there are too
// many for one call, it returns the most urgent.
func (w *watchList) due(region string) []store.Charge {
	now := time.Now()
	w.mu.Lock()
	defer w.mu.Unlock()
	var due []*watched
	for name, e := range w.entries {
		if now.Sub(e.seen) > forgetAfter {
			delete(w.entries, name)
		} else if now.Sub(e.short) < shortFor || now.Sub(e.peers[region].asked) > shortFor {
			due = append(due, e)
		}
	}
	if len(due) > maxAsksInCall {
		slices.SortFunc(due, func(a, b *watched) int {
			return cmp.Compare(b.urgency(region, now), a.urgency(region, now))
		})
		due = due[:maxAsksInCall]
	}
	charges := make([]store.Charge, len(due))
	for i, e := range due {
		r := e.peers[region]
		r.asked = now
		r.charges = e.charges
		charges[i] = e.charge
		e.peers[region] = r
	}
	return charges
}

// report records this region's position and the other region's offer, which may be nil. It reports
// whether the other region has newly reported that it needs a larger share.
func (w *watchList) report(own *position, region string, o *offer) (ranShort bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	e := w.entries[own.charge.Counter()]
	if e == nil {
		return false
	}
	e.own = new(*own)
	if o == nil {
		return false
	}
	r := e.peers[region]
	ranShort = o.Short && !r.offer.Short
	r.heard = time.Now()
	r.offer = *o
	e.peers[region] = r
	return ranShort
}

// isWanted reports whether another region has said lately that it needs a larger share of the
// counter.
func (w *watchList) isWanted(name store.Counter) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if e := w.entries[name]; e != nil {
		for _, r := range e.peers {
			if r.offer.Short && time.Since(r.heard) < shortFor {
				return true
			}
		}
	}
	return false
}

// Usage is an estimate of a split counter's usage over all regions.
type Usage struct {
	// Share is this region's fraction of the limit, from 0 to 1, with its loans.
	Share float64
	// Used is the sum of the usage that each region last reported, and Limit is the whole limit.
	Used, Limit int64
	// Error is how much more the other regions may have used since they reported, at their last
	// demand. Regions that have not reported lately are assumed to have used the whole limit, less
	// the shares of the regions that have.
	Error int64
}

// Usage returns the counter's usage over all regions, as of this node's last trades. It returns the
// zero Usage unless this node has traded the counter lately. It does no I/O.
func (s *Store) Usage(name store.Counter) (u Usage) {
	s.watched.mu.Lock()
	defer s.watched.mu.Unlock()
	e := s.watched.entries[name]
	if e == nil || e.own == nil {
		return u
	}
	rule := e.own.charge.Rule
	u = Usage{Share: float64(e.own.share()) / whole, Used: e.own.used, Limit: rule.Limit}
	unaccounted := whole - e.own.share()
	usedOutOfTouch := int64(0)
	allInTouch := true
	for region := range e.own.split.shares {
		if region == s.name {
			continue
		}
		r := e.peers[region]
		u.Used += r.offer.Used
		if age := time.Since(r.heard); age < 2*shortFor {
			unaccounted -= r.offer.Share
			u.Error += min(max(partOf(rule, r.offer.Share).Limit-r.offer.Used, 0), int64(r.offer.Demand*age.Seconds()))
		} else {
			usedOutOfTouch += r.offer.Used
			allInTouch = false
		}
	}
	if !allInTouch {
		u.Error += max(partOf(rule, max(unaccounted, 0)).Limit-usedOutOfTouch, 0)
	}
	return u
}
