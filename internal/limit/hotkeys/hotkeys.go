// Package hotkeys finds each limit's heaviest keys, in bounded memory and from a
// bounded sample of decisions.
package hotkeys

import (
	"cmp"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weirhq/weir/internal/limit/store"
)

// Times are in microseconds.
const (
	second = 1_000_000
	// A report covers the period in progress and the one before.
	period = 10 * second
	// Below this many decisions a second, every one is counted.
	samplesPerSecond = 1024
)

// Tracker is safe for concurrent use. The zero value is usable.
type Tracker struct {
	// One decision in 2^skip is counted, until the second ends.
	skip       atomic.Uint32
	secondEnds atomic.Int64

	mu                 sync.Mutex
	samples, estimated int64
	// The period in progress began at turned, and the one before it at since.
	since, turned int64
	tables        map[uint64]*[2]sketch
}

// Weight is how many decisions this one stands for, or 0 to leave it out. serial
// must differ from one decision to the next.
func (t *Tracker) Weight(now int64, serial uint32) int64 {
	if now >= t.secondEnds.Load() {
		t.advance(now)
	}
	skip := t.skip.Load()
	// Mixing keeps the sample from falling in step with keys that come in turn.
	mixed := serial * 0x9e3779b1
	mixed = (mixed ^ mixed>>15) * 0x85ebca6b
	if uint64(mixed)>>(32-skip) != 0 {
		return 0
	}
	return 1 << skip
}

// Add counts a decision on one limit. text is the whole key, and slack that of its quota.
func (t *Tracker) Add(table uint64, text []byte, slack, weight int64, denied bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.samples = t.samples + 1
	t.estimated = t.estimated + weight
	if t.samples%(2*samplesPerSecond) == 0 && t.skip.Load() < 24 {
		t.skip.Add(1)
	}
	if t.tables[table] == nil {
		t.tables[table] = new([2]sketch)
	}
	t.tables[table][0].add(text, weight, denied).slack = slack
}

func (t *Tracker) advance(now int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	ended := t.secondEnds.Load()
	if now < ended {
		return
	}
	perSecond := t.estimated * second / (now - ended + second)
	t.skip.Store(uint32(min(bits.Len64(uint64(perSecond/samplesPerSecond)), 24)))
	t.samples = 0
	t.estimated = 0
	t.secondEnds.Store(now + second)
	switch age := now - t.turned; {
	case t.tables == nil || age >= 2*period:
		t.tables = map[uint64]*[2]sketch{}
		t.since = now
		t.turned = now
	case age >= period:
		t.since = t.turned
		t.turned = now
		for table, pair := range t.tables {
			pair[0], pair[1] = pair[1][:0], pair[0]
			if len(pair[1]) == 0 {
				delete(t.tables, table)
			}
		}
	}
}

// Key is one of a limit's heaviest.
type Key struct {
	Key store.Key
	// Text is the whole key, or nil if that is too long to keep.
	Text  []byte
	Slack int64
	// PerSecond counts decisions, and leaves out any that may have been another key's.
	PerSecond, DeniedPerSecond float64
}

// Top lists at most n of a table's keys, the heaviest first.
func (t *Tracker) Top(table uint64, now int64, n int) []Key {
	t.advance(now)
	t.mu.Lock()
	defer t.mu.Unlock()
	pair := t.tables[table]
	if pair == nil {
		return nil
	}
	var keys []Key
	seconds := float64(max(now-t.since, second)) / second
	for _, s := range slices.Concat(pair[0], pair[1]) {
		// A key that took its slot from another and was not seen again is one of the crowd.
		if s.inherited > 0 && s.sightings == 1 {
			continue
		}
		i := slices.IndexFunc(keys, func(k Key) bool { return k.Key == s.key })
		if i < 0 {
			i = len(keys)
			keys = append(keys, Key{Key: s.key, Slack: s.slack})
			if !s.tooLong {
				keys[i].Text = append([]byte{}, s.text...)
			}
		}
		keys[i].PerSecond += float64(s.count-s.inherited) / seconds
		keys[i].DeniedPerSecond += float64(s.denied) / seconds
	}
	slices.SortStableFunc(keys, func(a, b Key) int { return cmp.Compare(b.PerSecond, a.PerSecond) })
	return keys[:min(len(keys), n)]
}
