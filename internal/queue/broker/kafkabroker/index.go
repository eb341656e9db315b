package kafkabroker

import (
	"cmp"
	"crypto/sha256"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// A record in a table's topic is a put, unless it has one of these headers.
const (
	// claimHeader marks a put that takes effect only if the key is absent.
	claimHeader = "claim"
	// deleteHeader marks a delete. Its value is the revision to delete.
	deleteHeader = "delete"
)

// digest is a hash of a table's key, which the index stores in place of the key.
type digest [16]byte

func digestOf(key []byte) digest {
	sum := sha256.Sum256(key)
	return digest(sum[:])
}

// indexEntry locates the record that holds a key's current value.
type indexEntry struct {
	// revision is the record's offset plus one, so that 0 can mean absent.
	revision int64
	// written is the record's timestamp, in Unix milliseconds.
	written int64
}

// write records that a key was written at a revision.
type write struct {
	key      digest
	revision int64
}

// index maps each key of a table to the record that holds its value. Every node applies the topic's
// records in the same order, so all agree on which claim won. It is safe for concurrent use.
type index struct {
	mu sync.Mutex
	// ttl is the table's retention, or 0 for forever.
	ttl     time.Duration
	entries map[digest]indexEntry
	// writes lists the writes in order of revision, including some that have been superseded.
	writes []write
	// next is the offset of the next record to be indexed.
	next int64
	// moved is closed, and replaced, when next rises.
	moved chan struct{}
}

func newIndex(ttl time.Duration) *index {
	return &index{ttl: ttl, entries: map[digest]indexEntry{}, moved: make(chan struct{})}
}

func (x *index) setTTL(ttl time.Duration) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.ttl = ttl
}

// isLive reports whether the entry exists and has not expired at the given time.
func (x *index) isLive(m indexEntry, at time.Time) bool {
	return m.revision != 0 && (x.ttl == 0 || at.UnixMilli()-m.written < x.ttl.Milliseconds())
}

// operationOf returns the header that makes a record a claim or a delete, or the zero header for a
// put.
func operationOf(r *kgo.Record) kgo.RecordHeader {
	for _, header := range r.Headers {
		if header.Key == claimHeader || header.Key == deleteHeader {
			return header
		}
	}
	return kgo.RecordHeader{}
}

// add applies a batch of records. It returns false, and changes nothing, if the batch starts at an
// offset that is already indexed, which means that the topic has lost records.
func (x *index) add(records []*kgo.Record) (ok bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if records[0].Offset < x.next {
		return false
	}
	for _, r := range records {
		key := digestOf(r.Key)
		kind := operationOf(r)
		old := x.entries[key]
		switch {
		case kind.Key == deleteHeader && string(kind.Value) == strconv.FormatInt(old.revision, 10):
			delete(x.entries, key)
		case kind.Key == "" || kind.Key == claimHeader && !x.isLive(old, r.Timestamp):
			x.entries[key] = indexEntry{r.Offset + 1, r.Timestamp.UnixMilli()}
			x.writes = append(x.writes, write{key, r.Offset + 1})
		}
	}
	last := records[len(records)-1]
	x.advance(last.Offset + 1)
	x.expire(last.Timestamp)
	return true
}

// advance raises x.next, and wakes those who wait for it. The caller must hold x.mu.
func (x *index) advance(next int64) {
	close(x.moved)
	x.next = max(x.next, next)
	x.moved = make(chan struct{})
}

// skipTo moves the index past records that have expired without being read.
func (x *index) skipTo(next int64) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.advance(next)
}

// expire drops expired and superseded writes from the front of x.writes. The caller must hold x.mu.
func (x *index) expire(now time.Time) {
	for ; len(x.writes) > 0; x.writes = x.writes[1:] {
		w := x.writes[0]
		m := x.entries[w.key]
		if m.revision != w.revision {
			continue // the key has been overwritten or deleted since this write
		}
		if x.isLive(m, now) {
			return
		}
		delete(x.entries, w.key)
	}
}

// progress returns the offset of the next record, and a channel that is closed when that offset
// rises.
func (x *index) progress() (next int64, moved <-chan struct{}) {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.next, x.moved
}

// find returns the key's current revision, or 0 if the key is absent.
func (x *index) find(key string) (revision int64) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if m := x.entries[digestOf([]byte(key))]; x.isLive(m, time.Now()) {
		return m.revision
	}
	return 0
}

// after returns the current revisions of up to most keys that were written after the given
// revision, in order.
func (x *index) after(revision int64, most int) (revisions []int64) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.expire(time.Now())
	byRevision := func(w write, revision int64) int { return cmp.Compare(w.revision, revision) }
	i, _ := slices.BinarySearchFunc(x.writes, revision+1, byRevision)
	for ; i < len(x.writes) && len(revisions) < most; i++ {
		w := x.writes[i]
		if x.entries[w.key].revision == w.revision {
			revisions = append(revisions, w.revision)
		}
	}
	return revisions
}

func (x *index) len() int {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.expire(time.Now())
	return len(x.entries)
}
