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
	// maxWatchedNotShort is the size from which the list takes only counters that are running short.
	maxWatchedNotShort = 512
	// shortFor is how long after it ran short a counter is included in every trade. Other counters
	// are included once in each such interval.
	shortFor = 2 * time.Second
	// forgetAfter leaves time to give back a loan once demand has ended.
	forgetAfter = 15 * time.Second
	// A full list drops the counter that was charged longest ago, of this many.
	evictionSample = 8
)

// watchList has the split counters that this node has charged of late.
type watchList struct {
	mu      sync.Mutex
	entries map[store.Counter]*watched
}

type watched struct {
	charge      store.Charge
	seen, short time.Time
	// costSince is when the charge's cost, the largest of late, was asked for.
	costSince time.Time
	charges   int64
	own       *position
	peers     map[string]report
}

// report is what a region last said.
type report struct {
	asked, heard time.Time
	offer        offer
	// charges is the counter's count when it was asked about.
	charges int64
}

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

// urgency grows with the charges since the region was last asked, and with the
// time, so that a quiet counter has its turn too.
func (e *watched) urgency(region string, now time.Time) float64 {
	r := e.peers[region]
	return float64(1+e.charges-r.charges) * min(now.Sub(r.asked), forgetAfter).Seconds()
}

func (w *watchList) largestCost(name store.Counter) int64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	if e := w.entries[name]; e != nil {
		return e.charge.Cost
	}
	return 0
}

// due lists the counters to ask a region about, the most urgent first.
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

// report notes a region's offer, which may be nil. It returns whether that region has just run short.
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

// isWanted reports whether another region has said of late that it is short of the counter.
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

// Usage is a split counter over all regions.
type Usage struct {
	// Share is this region's, from 0 to 1.
	Share float64
	// Used adds up what each region last said, of Limit.
	Used, Limit int64
	// Error is how much more the others may have used since, at their last demand.
	// Those that are not in touch count with all that the rest do not hold.
	Error int64
}

// Usage is zero unless this node has traded the counter of late.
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
