// Package decisionlog writes decisions as JSON Lines. No decision waits for it.
package decisionlog

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"gopkg.in/natefinch/lumberjack.v2"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/engine"
)

// Defaults of Options.
const (
	DefaultSample  = 0.01
	DefaultDenials = 1000
)

const (
	// The buffer holds this many decisions, and about this many bytes.
	buffered, bufferSize = 16_384, 32 << 20
	// A file is set aside at this many MiB, and this many old ones are kept.
	fileSize, oldFiles = 100, 4
	writeSize          = 64 << 10
	// closeTime is how long an output that has stalled may hold up a shutdown.
	closeTime = 2 * time.Second
)

// Cause says why a decision that belongs in the log is not there.
type Cause int

// The causes.
const (
	OverBound Cause = iota
	BufferFull
	WriteFailed
	Causes
)

func (c Cause) String() string { return [...]string{"over_bound", "buffer_full", "write_failed"}[c] }

// Options configure a Log.
type Options struct {
	// Path is a file, or - for standard output.
	Path string
	// Sample is the share of admissions that are written, and Denials the most in a second.
	Sample       float64
	Denials      int
	Node, Region string
	Events       *event.Sink
}

// line is one of the log's. A replay reads its last two fields.
type line struct {
	engine.Explanation
	// Sample is the share of admissions that the log has, unless it has them all.
	Sample *float64 `json:"sample,omitempty"`
	// Dropped counts the decisions that were lost since the line before.
	Dropped int64 `json:"dropped,omitempty"`
}

// Log is safe for concurrent use.
type Log struct {
	Options
	out     io.Writer
	queue   chan *engine.Snapshot
	held    atomic.Int64
	written atomic.Int64
	dropped [Causes]atomic.Int64
	health  event.Health

	mu      sync.Mutex
	second  int64
	denials int
	causes  map[uint64]bool

	stop, stopped chan struct{}
}

// Open fails if the file cannot be written.
func Open(options Options) (*Log, error) {
	if options.Path == "-" {
		return start(options, os.Stdout), nil
	}
	// The library would move aside whatever has the name, even a folder.
	file, err := os.OpenFile(options.Path, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err == nil && !info.Mode().IsRegular() {
		return start(options, file), nil
	}
	return start(
		options,
		&lumberjack.Logger{Filename: options.Path, MaxSize: fileSize, MaxBackups: oldFiles},
	), file.Close()
}

func start(options Options, out io.Writer) *Log {
	l := &Log{
		Options: options,
		out:     out,
		queue:   make(chan *engine.Snapshot, buffered),
		causes:  map[uint64]bool{},
		stop:    make(chan struct{}),
		stopped: make(chan struct{}),
	}
	l.health = event.Health{
		Events:    options.Events,
		Failing:   event.DecisionLogFailing,
		Recovered: event.DecisionLogRecovered,
	}
	go l.write()
	return l
}

// Decided takes each decision, and never blocks.
func (l *Log) Decided(c *engine.Call) {
	switch d := &c.Decision; {
	case d.Allowed && rand.Float64() >= l.Sample:
	case !d.Allowed && !l.isWithinBound(d.ID, c.Cause()):
		l.dropped[OverBound].Add(1)
	case len(l.queue) == buffered || l.held.Load() > bufferSize:
		l.dropped[BufferFull].Add(1)
	default:
		s := c.Snapshot()
		select {
		case l.queue <- s:
			l.held.Add(int64(s.Size))
		default:
			l.dropped[BufferFull].Add(1)
		}
	}
}

// isWithinBound keeps the last quarter of a second's room for keys that it has no line of, so that a flood crowds out no one else.
func (l *Log) isWithinBound(id engine.ID, cause uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	// Decisions come a little out of order, and a store's clock may step back.
	if second := id.Time / 1e6; second > l.second || second < l.second-1 {
		l.second = second
		l.denials = 0
		clear(l.causes)
	}
	if l.denials >= l.Denials || l.denials >= l.Denials-l.Denials/4 && l.causes[cause] {
		return false
	}
	l.denials = l.denials + 1
	l.causes[cause] = true
	return true
}

func (l *Log) write() {
	defer close(l.stopped)
	var batch bytes.Buffer
	encoder := json.NewEncoder(&batch)
	var lines, told int64
	for {
		var s *engine.Snapshot
		select {
		case s = <-l.queue:
		case <-l.stop:
			if len(l.queue) == 0 {
				return
			}
			continue
		}
		l.held.Add(-int64(s.Size))
		_, dropped := l.Counts()
		next := line{
			Explanation: s.Explain(l.Node, l.Region),
			Dropped:     dropped[OverBound] + dropped[BufferFull] + dropped[WriteFailed] - told,
		}
		told += next.Dropped
		if l.Sample < 1 {
			next.Sample = &l.Sample
		}
		if encoder.Encode(next) == nil {
			lines++
		}
		if len(l.queue) == 0 || batch.Len() >= writeSize {
			l.flush(&batch, lines)
			lines = 0
			l.gather()
		}
	}
}

// gather lets lines share a write, and spares their decisions the waking of this goroutine.
func (l *Log) gather() {
	if len(l.queue) == 0 {
		select {
		case <-l.stop:
		case <-time.After(10 * time.Millisecond):
		}
	}
}

func (l *Log) flush(batch *bytes.Buffer, lines int64) {
	_, err := l.out.Write(batch.Bytes())
	l.health.Note(err)
	if err != nil {
		l.dropped[WriteFailed].Add(lines)
	} else {
		l.written.Add(lines)
	}
	batch.Reset()
}

// Counts are of lines since the start.
func (l *Log) Counts() (written int64, dropped [Causes]int64) {
	for cause := range dropped {
		dropped[cause] = l.dropped[cause].Load()
	}
	return l.written.Load(), dropped
}

// Close writes what is in the buffer. Call it once.
func (l *Log) Close() error {
	close(l.stop)
	select {
	case <-l.stopped:
	case <-time.After(closeTime):
		return errors.New("the decision log's last lines could not be written in time")
	}
	if file, ok := l.out.(io.Closer); ok && l.out != os.Stdout {
		return file.Close()
	}
	return nil
}
