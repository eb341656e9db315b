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

// maxHeld bounds the lines of one log that wait to be put in order.
const maxHeld = 1_000_000

// stream gives one log's entries in time order, ties in file order.
type stream struct {
	name   string
	reader logfile.Reader
	width  int
	span   time.Duration
	skip   func(Skip) error

	held         queue
	ahead, spare []*logfile.Entry
	// newest is the latest time read, and given the latest handed on.
	newest, given int64
	newestLine    int
	ended         bool
}

// ranked is an item with its order: by time, and then by position.
type ranked struct {
	time     int64
	position int
	item     *logfile.Entry
}

// queue is a heap with the earliest first. Its Push and Pop take and give nothing,
// which spares each item a conversion to an interface.
type queue []ranked

func (q *queue) Len() int      { return len(*q) }
func (q *queue) Swap(i, j int) { (*q)[i], (*q)[j] = (*q)[j], (*q)[i] }
func (q *queue) Push(any)      {}
func (q *queue) Pop() any      { return nil }

func (q *queue) Less(i, j int) bool {
	a := &(*q)[i]
	b := &(*q)[j]
	return a.time < b.time || a.time == b.time && a.position < b.position
}

func (q *queue) add(time int64, position int, item *logfile.Entry) {
	*q = append(*q, ranked{time, position, item})
	heap.Push(q, nil)
}

func (q *queue) dropFirst() {
	heap.Pop(q)
	*q = (*q)[:len(*q)-1]
}

// first reads until no later line can come before the earliest held, and returns
// that one, or nil at the end.
func (s *stream) first() (*logfile.Entry, error) {
	for !s.ended && len(s.held) < maxHeld && (len(s.held) == 0 || s.newest-s.held[0].time < s.span.Microseconds()) {
		if err := s.read(); err != nil {
			return nil, fmt.Errorf("%s: %w", s.name, err)
		}
	}
	if len(s.held) == 0 {
		return nil, nil
	}
	return s.held[0].item, nil
}

func (s *stream) dropFirst() {
	s.given = s.held[0].time
	s.spare = append(s.spare, s.held[0].item)
	s.held.dropFirst()
}

// readAhead adds the log's next entry to those read ahead, and reports whether it had one.
func (s *stream) readAhead() (bool, error) {
	if len(s.spare) == 0 {
		s.spare = append(s.spare, &logfile.Entry{Values: make([]logfile.Value, s.width)})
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

// isOutlier reports whether the next entry is far ahead of the many that follow
// it. One wrong clock reading must not make the rest of the log late.
func (s *stream) isOutlier() (bool, error) {
	const witnesses = 100
	bound := s.ahead[0].Time - s.span.Microseconds()
	for i := 1; i <= witnesses; i++ {
		if i == len(s.ahead) {
			if more, err := s.readAhead(); !more {
				return false, err
			}
		}
		if s.ahead[i].Time >= bound {
			return false, nil
		}
	}
	return true, nil
}

// read holds one more entry, or skips it.
func (s *stream) read() (err error) {
	if len(s.ahead) == 0 {
		if more, err := s.readAhead(); !more {
			s.ended = true
			return err
		}
	}
	e := s.ahead[0]
	outlier := false
	if e.Time-s.newest > s.span.Microseconds() {
		outlier, err = s.isOutlier()
		if err != nil {
			return err
		}
	}
	s.ahead = slices.Delete(s.ahead, 0, 1)
	if behind := s.newest - e.Time; behind > s.span.Microseconds() || e.Time < s.given {
		bound := "more than --reorder " + s.span.String()
		if behind <= s.span.Microseconds() {
			bound = "and more than a million lines lie between"
		}
		s.spare = append(s.spare, e)
		reason := fmt.Sprintf(
			"it is %s behind line %d, %s",
			time.Duration(behind)*time.Microsecond,
			s.newestLine,
			bound,
		)
		return s.skip(Skip{File: s.name, Line: e.Line, Kind: Late, Reason: reason})
	}
	if e.Time >= s.newest && !outlier {
		s.newest = e.Time
		s.newestLine = e.Line
	}
	s.held.add(e.Time, e.Line, e)
	return nil
}

// merge visits the entries of all streams in time order, ties in the streams' order.
func merge(streams []*stream, visit func(*stream, *logfile.Entry) error) error {
	var heads queue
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
