// Package hotkeys finds each limit's heaviest keys, in bounded memory and from a bounded sample of
// decisions. hotkeys.go samples the decisions and reports the keys, and sketch.go counts the keys
// of one limit.
package hotkeys

import (
	"cmp"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weirhq/weir/internal/limit/store"
)

// These times are in microseconds.
const (
	second = 1_000_000
	// period is how often the counts start afresh. A report covers the current period and the
	// previous one.
	period = 10 * second
)

const (
	// samplesPerSecond is roughly how many decisions a second are sampled. Below that rate, every
	// decision is counted.
	samplesPerSecond = 1024
	// maxSkip bounds the sampling: at least one decision in 2^maxSkip is counted.
	maxSkip = 24
)

// Tracker counts the keys of a sample of decisions. For each decision call Weight, and then Add if
// the weight is positive. The zero value is usable, and it is safe for concurrent use.
type Tracker struct {
	// skip sets the sampling rate to one decision in 2^skip. The rate is chosen anew at secondEnds.
	skip       atomic.Uint32
	secondEnds atomic.Int64

	mu sync.Mutex
	// samples counts this second's samples, and estimated the decisions that they stand for.
	samples, estimated int64
	// since is when the previous period began, and turned is when the current period began.
	since, turned int64
	// tables maps a table's ID to its counts of keys for the current period, and then for the
	// previous period.
	tables map[uint64]*[2]sketch
}

// Weight returns how many decisions this decision stands for if it is sampled, and otherwise 0. now
// is in microseconds, and serial must differ from one decision to the next.
func (t *Tracker) Weight(now int64, serial uint32) int64 {
	if now >= t.secondEnds.Load() {
		t.advance(now)
	}
	skip := t.skip.Load()
	// The serial is mixed, so that keys that arrive in a fixed rotation are still sampled evenly.
	mixed := serial * 0x9e3779b1
	mixed = (mixed ^ mixed>>15) * 0x85ebca6b
	if uint64(mixed)>>(32-skip) != 0 {
		return 0
	}
	return 1 << skip
}

// Add counts a sampled decision on one limit's table. text is the whole key, slack is how much of
// the key's quota may be leased, and weight comes from Weight.
func (t *Tracker) Add(table uint64, text []byte, slack, weight int64, denied bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.samples++
	t.estimated += weight
	if t.samples%(2*samplesPerSecond) == 0 && t.skip.Load() < maxSkip {
		t.skip.Add(1)
	}
	if t.tables[table] == nil {
		t.tables[table] = new([2]sketch)
	}
	t.tables[table][0].add(text, weight, denied).slack = slack
}

// advance starts a new second if the current one has ended. It sets the sampling rate from that
// second's traffic, and starts a new period if one is due.
func (t *Tracker) advance(now int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	ended := t.secondEnds.Load()
	if now < ended {
		return
	}
	perSecond := t.estimated * second / (now - ended + second)
	t.skip.Store(uint32(min(bits.Len64(uint64(perSecond/samplesPerSecond)), maxSkip)))
	t.samples = 0
	t.estimated = 0
	t.secondEnds.Store(now + second)
	age := now - t.turned
	switch {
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

// Key is one of a limit's heaviest keys.
type Key struct {
	// Key is the key as the store knows it.
	Key store.Key
	// Text is the whole key, or nil if the key is too long to keep.
	Text []byte
	// Slack is how much of the key's quota all nodes together may hold as leases.
	Slack int64
	// PerSecond and DeniedPerSecond estimate the key's rates of decisions and of denials. They
	// leave out any decisions that may have been another key's.
	PerSecond, DeniedPerSecond float64
}

// Top returns at most n of a table's keys, the heaviest first. now is in microseconds.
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
		// A key that took over another key's slot, and was not seen again, is not a heavy key.
		if s.inherited > 0 && s.samples == 1 {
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
