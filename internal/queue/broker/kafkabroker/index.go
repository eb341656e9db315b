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

// A table's record is a put, unless it has one of these headers.
const (
	claimHeader = "claim"
	// deleteHeader has the revision that it deletes.
	deleteHeader = "delete"
)

type digest [16]byte

func digestOf(key []byte) digest {
	sum := sha256.Sum256(key)
	return digest(sum[:])
}

// mark has a revision that is its record's offset and one, and a time in milliseconds.
type mark struct{ revision, written int64 }

type write struct {
	key      digest
	revision int64
}

// index says where each key's value is. The order of the log settles claims, the same on every node.
type index struct {
	mu     sync.Mutex
	life   time.Duration
	marks  map[digest]mark
	writes []write
	next   int64
	// moved is closed, and replaced, when next rises.
	moved chan struct{}
}

func newIndex(life time.Duration) *index {
	return &index{life: life, marks: map[digest]mark{}, moved: make(chan struct{})}
}

func (x *index) setLife(life time.Duration) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.life = life
}

func (x *index) isLive(m mark, at time.Time) bool {
	return m.revision != 0 && (x.life == 0 || at.UnixMilli()-m.written < x.life.Milliseconds())
}

// add refuses records at offsets that it has passed.
func (x *index) add(records []*kgo.Record) (ok bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if records[0].Offset < x.next {
		return false
	}
	for _, r := range records {
		key := digestOf(r.Key)
		kind := kgo.RecordHeader{}
		if i := slices.IndexFunc(
			r.Headers,
			func(h kgo.RecordHeader) bool { return h.Key == claimHeader || h.Key == deleteHeader },
		); i >= 0 {
			kind = r.Headers[i]
		}
		switch old := x.marks[key]; {
		case kind.Key == deleteHeader && string(kind.Value) == strconv.FormatInt(old.revision, 10):
			delete(x.marks, key)
		case kind.Key == "" || kind.Key == claimHeader && !x.isLive(old, r.Timestamp):
			x.marks[key] = mark{r.Offset + 1, r.Timestamp.UnixMilli()}
			x.writes = append(x.writes, write{key, r.Offset + 1})
		}
	}
	last := records[len(records)-1]
	x.advance(last.Offset + 1)
	x.expire(last.Timestamp)
	return true
}

func (x *index) advance(next int64) {
	close(x.moved)
	x.next = max(x.next, next)
	x.moved = make(chan struct{})
}

func (x *index) skipTo(next int64) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.advance(next)
}

func (x *index) expire(now time.Time) {
	for ; len(x.writes) > 0; x.writes = x.writes[1:] {
		if w, m := x.writes[0], x.marks[x.writes[0].key]; m.revision == w.revision && x.isLive(m, now) {
			return
		} else if m.revision == w.revision {
			delete(x.marks, w.key)
		}
	}
}

func (x *index) progress() (next int64, moved <-chan struct{}) {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.next, x.moved
}

// find gives 0 for a key that is absent.
func (x *index) find(key string) (revision int64) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if m := x.marks[digestOf([]byte(key))]; x.isLive(m, time.Now()) {
		return m.revision
	}
	return 0
}

// after gives the revisions of the next keys.
func (x *index) after(revision int64, most int) (revisions []int64) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.expire(time.Now())
	i, _ := slices.BinarySearchFunc(
		x.writes,
		revision+1,
		func(w write, revision int64) int { return cmp.Compare(w.revision, revision) },
	)
	for ; i < len(x.writes) && len(revisions) < most; i++ {
		if w := x.writes[i]; x.marks[w.key].revision == w.revision {
			revisions = append(revisions, w.revision)
		}
	}
	return revisions
}

func (x *index) len() int {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.expire(time.Now())
	return len(x.marks)
}
