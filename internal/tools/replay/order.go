package replay

import (
	"container/heap"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/tools/logfile"
)

// maxHeld bounds the entries of one log that are buffered for sorting.
const maxHeld = 1_000_000

// stream returns one log's entries in time order, and entries with equal times in file order.
type stream struct {
	name       string
	reader     logfile.Reader
	fieldCount int
	reorder    time.Duration
	skip       func(Skip) error

	// held buffers the entries that are waiting to be returned, with the earliest first.
	held entryHeap
	// ahead lists the entries that were read but are not in held yet. spare lists entries whose
	// memory can be reused.
	ahead, spare []*logfile.Entry
	// newest is the latest time that was read, apart from outliers. lastReturned is the time of the
	// last entry that was returned.
	newest, lastReturned int64
	newestLine           int
	ended                bool
}

// heapItem is an entry with its sort key: first time, and then position.
type heapItem struct {
	time     int64
	position int
	item     *logfile.Entry
}

// entryHeap is a heap with the earliest entry first. Use add and dropFirst, which resize the slice
// themselves. Push and Pop do nothing, which avoids converting each item to an interface.
type entryHeap []heapItem

func (q *entryHeap) Len() int      { return len(*q) }
func (q *entryHeap) Swap(i, j int) { (*q)[i], (*q)[j] = (*q)[j], (*q)[i] }
func (q *entryHeap) Push(any)      {}
func (q *entryHeap) Pop() any      { return nil }

func (q *entryHeap) Less(i, j int) bool {
	a := &(*q)[i]
	b := &(*q)[j]
	return a.time < b.time || a.time == b.time && a.position < b.position
}

func (q *entryHeap) add(time int64, position int, item *logfile.Entry) {
	*q = append(*q, heapItem{time, position, item})
	heap.Push(q, nil)
}

func (q *entryHeap) dropFirst() {
	heap.Pop(q)
	*q = (*q)[:len(*q)-1]
}

// first returns the earliest remaining entry without removing it, or nil at the end of the log. It
// reads ahead until no unread line can come before that entry.
func (s *stream) first() (*logfile.Entry, error) {
	for !s.ended && len(s.held) < maxHeld && (len(s.held) == 0 || s.newest-s.held[0].time < s.reorder.Microseconds()) {
		if err := s.read(); err != nil {
			return nil, fmt.Errorf("%s: %w", s.name, err)
		}
	}
	if len(s.held) == 0 {
		return nil, nil
	}
	return s.held[0].item, nil
}

// dropFirst removes the entry that first returned, and keeps its memory for reuse.
func (s *stream) dropFirst() {
	s.lastReturned = s.held[0].time
	s.spare = append(s.spare, s.held[0].item)
	s.held.dropFirst()
}

// readAhead appends the log's next entry to s.ahead, skipping unreadable lines. It returns false at
// the end of the log, or with an error.
func (s *stream) readAhead() (bool, error) {
	if len(s.spare) == 0 {
		s.spare = append(s.spare, &logfile.Entry{Values: make([]logfile.Value, s.fieldCount)})
	}
	e := s.spare[len(s.spare)-1]
	for {
		clear(e.Values)
		err := s.reader.Read(e)
		if err == nil {
			s.spare = s.spare[:len(s.spare)-1]
			s.ahead = append(s.ahead, e)
			return true, nil
		}
		if bad, ok := errors.AsType[*logfile.LineError](err); ok {
			err = s.skip(Skip{File: s.name, Line: bad.Line, Kind: Unreadable, Reason: bad.Cause.Error()})
		}
		if errors.Is(err, io.EOF) {
			return false, nil
		}
		if err != nil {
			return false, fmt.Errorf("after line %d: %w", s.newestLine, err)
		}
	}
}

// isOutlier reports whether the next entry's time is far ahead of the 100 entries that follow it.
// One wrong timestamp must not make the rest of the log count as late.
func (s *stream) isOutlier() (bool, error) {
	const witnesses = 100
	bound := s.ahead[0].Time - s.reorder.Microseconds()
	for i := 1; i <= witnesses; i++ {
		if i == len(s.ahead) {
			more, err := s.readAhead()
			if !more {
				return false, err
			}
		}
		if s.ahead[i].Time >= bound {
			return false, nil
		}
	}
	return true, nil
}

// read moves the log's next entry into s.held, or skips it if it is too late to be sorted.
func (s *stream) read() (err error) {
	if len(s.ahead) == 0 {
		more, err := s.readAhead()
		if !more {
			s.ended = true
			return err
		}
	}
	e := s.ahead[0]
	outlier := false
	if e.Time-s.newest > s.reorder.Microseconds() {
		outlier, err = s.isOutlier()
		if err != nil {
			return err
		}
	}
	s.ahead = slices.Delete(s.ahead, 0, 1)
	behind := s.newest - e.Time
	if behind > s.reorder.Microseconds() || e.Time < s.lastReturned {
		bound := "more than --reorder " + s.reorder.String()
		if behind <= s.reorder.Microseconds() {
			bound = "and more than a million lines lie between"
		}
		s.spare = append(s.spare, e)
		lag := time.Duration(behind) * time.Microsecond
		reason := fmt.Sprintf("it is %s behind line %d, %s", lag, s.newestLine, bound)
		return s.skip(Skip{File: s.name, Line: e.Line, Kind: Late, Reason: reason})
	}
	if e.Time >= s.newest && !outlier {
		s.newest = e.Time
		s.newestLine = e.Line
	}
	s.held.add(e.Time, e.Line, e)
	return nil
}

// merge calls visit for the entries of all streams in time order. Entries with equal times come in
// the order of the streams.
func merge(streams []*stream, visit func(*stream, *logfile.Entry) error) error {
	var heads entryHeap
	advance := func(i int) error {
		e, err := streams[i].first()
		if e != nil {
			heads.add(e.Time, i, e)
		}
		return err
	}
	for i := range streams {
		if err := advance(i); err != nil {
			return err
		}
	}
	for len(heads) > 0 {
		i := heads[0].position
		e := heads[0].item
		if err := visit(streams[i], e); err != nil {
			return err
		}
		heads.dropFirst()
		streams[i].dropFirst()
		if err := advance(i); err != nil {
			return err
		}
	}
	return nil
}
