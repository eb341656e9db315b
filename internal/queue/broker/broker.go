// Package broker defines the interface between a job queue and the system that stores it. For each
// queue, a broker stores bytes in one FIFO queue and four key-value tables. It knows nothing of
// jobs.
//
// broker.go has the interfaces, address.go parses a broker's URL, and names.go maps a queue's name
// to the names of its streams or topics and back. The packages natsbroker, kafkabroker and
// embeddedbroker are the implementations.
package broker

import (
	"context"
	"errors"
	"time"
)

const (
	// MaxSize is the size of the largest entry or value, in bytes. It fits the default limits of
	// NATS and Kafka.
	MaxSize = 960 << 10
	// MaxInFlight is the most entries that may be unacknowledged at receivers, including those that
	// wait for a retry.
	MaxInFlight = 20_000
)

// ErrFull reports that the broker has no room, and has stored nothing. After any other error from
// Append, the entry may have been stored.
var ErrFull = errors.New("the queue is full")

// ErrPastEnd reports that the FIFO queue ends before a position that Append once returned, which
// means that the broker has lost its latest entries.
var ErrPastEnd = errors.New("the queue ends before that position")

// ErrStaleReceiver reports that the queue has been deleted and recreated. Only a new Receiver gets
// its entries.
var ErrStaleReceiver = errors.New("the queue was deleted from the broker, and has been made anew")

// Broker is a connection to the system that stores queues. It is safe for concurrent use.
type Broker interface {
	// Queue returns a handle on the named queue. It does no I/O, so the queue need not exist.
	Queue(name string) Queue
	// List returns the stored queues whose names begin with start, and their current retentions. It
	// finds only names in which the rest is letters, digits, dots, hyphens and underscores.
	List(ctx context.Context, start string) (map[string]Retentions, error)
	// Close closes the connection. Close the broker's queues first.
	Close()
}

// Retentions says how long each table keeps a value, indexed by TableName. Zero means forever. The
// retentions may change from one call of Prepare to the next.
type Retentions [Tables]time.Duration

// Position is the place of an entry in a FIFO queue. Partition is 0 on a broker without partitions.
type Position struct {
	Partition int32
	Offset    int64
}

// Backlog counts the entries of a FIFO queue.
type Backlog struct {
	// Depth is the number of entries that have not been acknowledged.
	Depth int64
	// Appended is the number of entries that were ever appended.
	Appended int64
}

// Queue is a handle on one FIFO queue and its tables. Methods that take a context may block on the
// broker. It is safe for concurrent use, except that calls of Prepare and Backlog must not overlap.
//
// Prepare and Backlog must each succeed once before the other methods are used. Backlog must then
// be called often, since other methods rely on what it last saw.
type Queue interface {
	// Prepare creates whatever the queue lacks in the broker, and applies the tables' retentions.
	Prepare(context.Context, Retentions) error
	// Backlog returns the current counts of entries.
	Backlog(context.Context) (Backlog, error)
	// Oldest returns when the oldest unacknowledged entry was appended, or the zero time if there
	// is none.
	Oldest(context.Context) (time.Time, error)

	// Append adds an entry to the FIFO queue, and returns its position once the broker has accepted
	// it. The error wraps ErrFull if there is no room.
	Append(ctx context.Context, data []byte) (Position, error)
	// Holds reports whether the entry at a position has yet to be acknowledged. It may still report
	// true for a while after the acknowledgement.
	Holds(context.Context, Position) (bool, error)
	// Read returns the entry at a position, even if it has been acknowledged but not yet removed.
	// It returns nil if the entry is gone, and ErrPastEnd if the queue ends before the position.
	Read(context.Context, Position) ([]byte, error)
	// NewReceiver returns a new consumer of the FIFO queue, which the caller must close.
	NewReceiver() (Receiver, error)

	// Table returns one of the queue's tables. It does no I/O.
	Table(TableName) Table
	// Sync blocks until all earlier writes to the FIFO queue and to the given tables would survive
	// a power cut. It does nothing on a broker outside the process, whose own settings decide
	// durability.
	Sync(context.Context, ...TableName) error
	// IsShared reports whether another handle, in this process or any other, may be using the
	// queue.
	IsShared() bool
	// Close releases the handle. The stored queue remains.
	Close()
}

// Receiver consumes a FIFO queue. No other receiver gets one of its deliveries until Retry is
// called on that delivery, or this receiver is closed or dies. Calls of Receive must not overlap.
type Receiver interface {
	// Receive calls take with each of up to most deliveries. It returns within about two seconds,
	// even if there are none.
	Receive(ctx context.Context, most int, take func(Delivery)) error
	// OwnsPartitions reports whether a part of the queue is assigned to this receiver alone, so
	// that those entries wait whenever it does not call Receive.
	OwnsPartitions() bool
	// Close stops the receiver. Its unacknowledged entries are delivered again to others.
	Close()
}

// Delivery is an entry that a Receiver has handed out. The holder must call either Ack or Retry,
// once. Neither waits for the broker, and if the call never reaches it, the entry is delivered
// again.
type Delivery interface {
	// Data returns the bytes that were appended.
	Data() []byte
	// Position returns the entry's place in the queue.
	Position() Position
	// MayBeRepeat reports whether the entry may have been delivered before.
	MayBeRepeat() bool
	// IsLost reports whether the entry is known to have been reassigned to another receiver.
	IsLost() bool
	// Ack acknowledges the entry, which removes it from the queue.
	Ack()
	// Retry has the entry delivered again after the given delay.
	Retry(after time.Duration)
}

// TableName identifies one of a queue's key-value tables. Each table has its own retention.
type TableName int

// These are the tables of a queue. A broker treats them all alike.
const (
	// Results holds the results of finished jobs.
	Results TableName = iota
	// Keys holds idempotency keys, and other short-lived records about jobs.
	Keys
	// Dead holds the jobs that have failed for good.
	Dead
	// Marks holds state of the queue itself, such as whether it is paused.
	Marks
	// Tables is the number of tables, and not a table itself.
	Tables
)

// String returns the table's name, which is part of the name of its stream or topic.
func (t TableName) String() string { return [...]string{"results", "keys", "dead", "marks"}[t] }

// Entry is a value in a Table. Revision rises with each write to the table, and is 0 if the key is
// absent.
type Entry struct {
	Value    []byte
	Revision int64
}

// Table is a key-value table. Keys must be letters and digits, and values must not be empty. A read
// sees every write that completed before it. All methods block on the broker, and are safe for
// concurrent use.
type Table interface {
	// Get returns the key's entry, or the zero Entry if the key is absent.
	Get(ctx context.Context, key string) (Entry, error)
	// Put sets the key's value.
	Put(ctx context.Context, key string, value []byte) error
	// Claim sets the key's value only if the key is absent, and returns the value that the key then
	// has.
	Claim(ctx context.Context, key string, value []byte) ([]byte, error)
	// Delete removes the key, unless it has been written since the given revision.
	Delete(ctx context.Context, key string, revision int64) error
	// Scan returns up to most entries with revisions above after, in order of revision. It may
	// return fewer, but returns none only at the end of the table.
	Scan(ctx context.Context, after int64, most int) ([]Entry, error)
	// Len returns the number of keys.
	Len(context.Context) (int64, error)
}
