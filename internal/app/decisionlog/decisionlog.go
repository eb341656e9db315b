// Package decisionlog writes a node's decisions to a file as JSON Lines. It logs a sample of the
// admissions, and the denials up to a number per second. A background goroutine does the writing.
// If that falls behind, lines are dropped and counted, so no decision ever waits for the log.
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
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/engine"
)

// These are the defaults of the flags that set Options.Sample and Options.Denials. Open does not
// apply them.
const (
	DefaultSample  = 0.01
	DefaultDenials = 1000
)

const (
	// The buffer holds at most maxBufferedLines decisions, and about maxBufferedBytes.
	maxBufferedLines = 16_384
	maxBufferedBytes = 32 << 20
	// The file is rotated when it reaches maxFileMiB, and maxOldFiles rotated files are kept.
	maxFileMiB  = 100
	maxOldFiles = 4
	// writeSize is the size in bytes at which a batch of lines is written, even if more are waiting.
	writeSize = 64 << 10
	// closeTimeout is how long an output that has stalled may delay a shutdown.
	closeTimeout = 2 * time.Second
)

// Cause says why a decision that should have been logged was dropped.
type Cause int

// These are the causes of a dropped line.
const (
	// OverBound means that the cap on logged denials per second, Options.Denials, left no room for
	// the line.
	OverBound Cause = iota
	// BufferFull means that decisions arrived faster than they could be written.
	BufferFull
	// WriteFailed means that the output returned an error.
	WriteFailed
	// Causes is the number of causes, and not a cause itself.
	Causes
)

// String returns the cause as a metric's label has it, such as "buffer_full".
func (c Cause) String() string {
	names := [Causes]string{OverBound: "over_bound", BufferFull: "buffer_full", WriteFailed: "write_failed"}
	return names[c]
}

// Options configure a Log.
type Options struct {
	// Path is the file to append to, or "-" for standard output.
	Path string
	// Sample is the share of admissions that are logged, from 0 to 1.
	Sample float64
	// Denials is the most denials that are logged in one second.
	Denials int
	// Node and Region identify this node in each line.
	Node, Region string
	// Events receives an event when writing starts to fail, and when it recovers.
	Events *event.Sink
}

// line is one line of the log. `weir replay` reads Sample and Dropped to learn how complete the log
// is.
type line struct {
	decision.Explanation
	// Sample is the share of admissions that are logged. It is omitted if all of them are.
	Sample *float64 `json:"sample,omitempty"`
	// Dropped is the number of decisions that were dropped since the previous line.
	Dropped int64 `json:"dropped,omitempty"`
}

// Log is an open decision log. It is safe for concurrent use.
type Log struct {
	Options
	out         io.Writer
	queue       chan *engine.Snapshot
	queuedBytes atomic.Int64
	written     atomic.Int64
	dropped     [Causes]atomic.Int64
	health      event.Health

	// mu guards the count of denials in the current second, and the set of their engine.Call.Cause
	// values.
	mu           sync.Mutex
	second       int64
	denials      int
	loggedCauses map[uint64]bool

	// stop is closed by Close, and stopped is closed when writeLoop returns.
	stop, stopped chan struct{}
}

// Open opens the log and starts its writer. A regular file is rotated by size, but a pipe or a
// device is not. Open returns an error if the file cannot be opened for writing. The caller must
// call Close.
func Open(options Options) (*Log, error) {
	if options.Path == "-" {
		return start(options, os.Stdout), nil
	}
	// Check the path first, because lumberjack would rotate away whatever has that name, even a
	// folder.
	file, err := os.OpenFile(options.Path, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err == nil && !info.Mode().IsRegular() {
		return start(options, file), nil
	}
	rotating := &lumberjack.Logger{Filename: options.Path, MaxSize: maxFileMiB, MaxBackups: maxOldFiles}
	return start(options, rotating), file.Close()
}

// start returns a log that writes to out, with its writer running.
func start(options Options, out io.Writer) *Log {
	l := &Log{
		Options:      options,
		out:          out,
		queue:        make(chan *engine.Snapshot, maxBufferedLines),
		loggedCauses: map[uint64]bool{},
		stop:         make(chan struct{}),
		stopped:      make(chan struct{}),
	}
	l.health = event.Health{
		Events:    options.Events,
		Failing:   event.DecisionLogFailing,
		Recovered: event.DecisionLogRecovered,
	}
	go l.writeLoop()
	return l
}

// Decided queues a decision for writing, unless it is outside the sample or must be dropped. It
// never waits for the output, and does not keep c.
func (l *Log) Decided(c *engine.Call) {
	d := &c.Decision
	switch {
	case d.Allowed && rand.Float64() >= l.Sample:
		// This admission is not in the sample.
	case !d.Allowed && !l.allowDenial(d.ID, c.Cause()):
		l.dropped[OverBound].Add(1)
	case len(l.queue) == maxBufferedLines || l.queuedBytes.Load() > maxBufferedBytes:
		l.dropped[BufferFull].Add(1)
	default:
		s := c.Snapshot()
		select {
		case l.queue <- s:
			l.queuedBytes.Add(int64(s.Size))
		default:
			l.dropped[BufferFull].Add(1)
		}
	}
}

// allowDenial reports whether the current second's allowance has room for another denial, and
// counts the denial if so. The last quarter of the allowance is reserved for causes that have no
// line in this second yet, so that a flood from one key cannot hide the others.
func (l *Log) allowDenial(id decision.ID, cause uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	// Decisions arrive a little out of order, so a decision from the previous second does not
	// restart the count. A still older decision does, since the store's clock must have stepped
	// back.
	second := id.Time / 1e6
	if second > l.second || second < l.second-1 {
		l.second = second
		l.denials = 0
		clear(l.loggedCauses)
	}
	onlyReserveLeft := l.denials >= l.Denials-l.Denials/4
	if l.denials >= l.Denials || onlyReserveLeft && l.loggedCauses[cause] {
		return false
	}
	l.denials++
	l.loggedCauses[cause] = true
	return true
}

// writeLoop encodes the queued decisions and writes them in batches. It returns once Close has been
// called and the queue is empty.
func (l *Log) writeLoop() {
	defer close(l.stopped)
	var batch bytes.Buffer
	encoder := json.NewEncoder(&batch)
	var lines int64         // the number of lines in batch
	var reportedDrops int64 // the sum of Dropped over all lines so far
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
		l.queuedBytes.Add(-int64(s.Size))
		_, dropped := l.Counts()
		next := line{
			Explanation: s.Explain(l.Node, l.Region),
			Dropped:     dropped[OverBound] + dropped[BufferFull] + dropped[WriteFailed] - reportedDrops,
		}
		reportedDrops += next.Dropped
		if l.Sample < 1 {
			next.Sample = &l.Sample
		}
		if encoder.Encode(next) == nil {
			lines++
		}
		if len(l.queue) == 0 || batch.Len() >= writeSize {
			l.flush(&batch, lines)
			lines = 0
			l.waitForMore()
		}
	}
}

// waitForMore pauses briefly if the queue is empty. Lines that arrive meanwhile share one write,
// and their decisions are spared the cost of waking the writer.
func (l *Log) waitForMore() {
	if len(l.queue) == 0 {
		select {
		case <-l.stop:
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// flush writes and empties the batch, and counts its lines as written or dropped.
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

// Counts returns how many lines have been written since Open, and how many have been dropped for
// each Cause.
func (l *Log) Counts() (written int64, dropped [Causes]int64) {
	for cause := range dropped {
		dropped[cause] = l.dropped[cause].Load()
	}
	return l.written.Load(), dropped
}

// Close writes the buffered decisions and closes the file. If the output has stalled, it gives up
// after two seconds and returns an error. It must be called only once.
func (l *Log) Close() error {
	close(l.stop)
	select {
	case <-l.stopped:
	case <-time.After(closeTimeout):
		return errors.New("the decision log's last lines could not be written in time")
	}
	if file, ok := l.out.(io.Closer); ok && l.out != os.Stdout {
		return file.Close()
	}
	return nil
}
