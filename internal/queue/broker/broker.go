// Package broker is the seam between a queue and what stores it. A broker keeps
// bytes in a line and in a few tables, and knows nothing of jobs.
package broker

import (
	"context"
	"errors"
	"time"
)

const (
	// MaxSize is that of any value, and fits the default limits of NATS and Kafka.
	MaxSize = 960 << 10
	// MaxTaken is how many entries may be with receivers, or waiting for a retry.
	MaxTaken = 20_000
)

// ErrFull says that there is no room, and that nothing was stored. After any other error, something may have been.
var ErrFull = errors.New("the queue is full")

// ErrPastEnd says that the line does not reach a position that it once gave, so it has lost its tail.
var ErrPastEnd = errors.New("the line ends before that position")

// ErrStaleReceiver says that the line has been made anew, and that only a new receiver gets its entries.
var ErrStaleReceiver = errors.New("the queue was deleted from the broker, and has been made anew")

// Broker is a connection. Close it after its queues.
type Broker interface {
	// Queue does not ask the broker.
	Queue(name string) Queue
	// List returns the stored queues whose names begin with start, and the lives that they have now.
	// The rest of each name must be letters, digits, dots, hyphens and underscores.
	List(ctx context.Context, start string) (map[string]Lives, error)
	Close()
}

// Lives says how long each table keeps a value, and may change from one Prepare to the next. Zero is for good.
type Lives [Tables]time.Duration

// Position is where an entry is in its line.
type Position struct {
	Partition int32
	Offset    int64
}

// Backlog counts what has not been acknowledged, and what ever was appended.
type Backlog struct{ Depth, Appended int64 }

// Queue is safe for concurrent use, but that Prepare and Backlog take turns.
// Its other methods need one success of each first, and Backlog to be called often.
type Queue interface {
	// Prepare makes what is missing.
	Prepare(context.Context, Lives) error
	Backlog(context.Context) (Backlog, error)
	// Oldest is when the oldest entry was appended, or zero.
	Oldest(context.Context) (time.Time, error)

	Append(ctx context.Context, data []byte) (Position, error)
	// Holds may go on saying yes for a while after the acknowledgement.
	Holds(context.Context, Position) (bool, error)
	// Read gives nil for an entry that is not there, or ErrPastEnd. It may give one that has been acknowledged.
	Read(context.Context, Position) ([]byte, error)
	NewReceiver() (Receiver, error)

	Table(TableName) Table
	// Sync returns when all that the line and those tables had at the call would survive a power
	// cut. It does nothing on a broker outside the process, whose own settings decide that.
	Sync(context.Context, ...TableName) error
	// IsShared is false only if no other handle, in any process, can be using the queue.
	IsShared() bool
	Close()
}

// Receiver keeps its deliveries from other receivers until they are settled, or it is closed or dies.
type Receiver interface {
	// Receive hands over up to that many, and returns within about two seconds.
	Receive(ctx context.Context, most int, take func(Delivery)) error
	// HoldsAShare says that a part of the line is its alone, even while it does not receive.
	HoldsAShare() bool
	Close()
}

// Delivery is settled by one call of Ack or Retry. If that is lost, it is delivered again.
type Delivery interface {
	Data() []byte
	Position() Position
	// MayBeRepeat is false only for a first delivery.
	MayBeRepeat() bool
	// IsLost says that it has gone to another receiver.
	IsLost() bool
	Ack()
	Retry(after time.Duration)
}

// TableName tells a queue's tables apart, each of which has its own life.
type TableName int

// The tables.
const (
	Results TableName = iota
	Keys
	Dead
	Marks
	Tables
)

func (t TableName) String() string { return [...]string{"results", "keys", "dead", "marks"}[t] }

// Entry is a table's. Revision rises with each write, and is 0 for a key that is absent.
type Entry struct {
	Value    []byte
	Revision int64
}

// Table has keys of letters and digits, and values that are not empty. A read sees every write that came before it.
type Table interface {
	Get(ctx context.Context, key string) (Entry, error)
	Put(ctx context.Context, key string, value []byte) error
	// Claim puts the value only if the key is absent, and gives the one that it then has.
	Claim(ctx context.Context, key string, value []byte) ([]byte, error)
	// Delete does nothing if the key has been written since that revision.
	Delete(ctx context.Context, key string, revision int64) error
	// Scan gives up to that many entries after a revision, in order, and none only at the end.
	Scan(ctx context.Context, after int64, most int) ([]Entry, error)
	Len(context.Context) (int64, error)
}
