package store

import "time"

// Shared is a store that many nodes use, and that can fail.
type Shared interface {
	Store
	// Health takes no lock. The result never changes.
	Health() *Health
	// Returned is when the shard with the charge's counter last came back, if ever.
	Returned(*Charge) time.Time
	// Timeout is the longest that Apply takes.
	Timeout() time.Duration
}

// Health is what a node knows of a shared store.
type Health struct {
	// Down is why the store, or a shard of it, is known to be down, or nil.
	Down error
	// Returned is when it, or a shard of it, last came back.
	Returned time.Time
	// Nodes is how many use the store, this one included. It is 0 until they are counted.
	Nodes int
	// Known says that the other nodes have had time to count this one.
	Known bool
}

// Durable is a shared store whose budgets outlive a loss of its data, because each node keeps
// a copy of their counters and puts it back.
type Durable interface {
	// Track names the tables whose budgets the node copies even if it never charges them. It
	// may block for up to a second, until the other nodes have counted this one.
	Track([]Counted)
	// Recall gives the node's copy of the charge's counter. It does no I/O.
	Recall(*Charge) Recalled
	// Roster is how many nodes may answer for budgets in an outage, or 0 if that is not known.
	// It includes those that have stopped of late, since they can come back.
	Roster() int
	// TakeLoss gives what was lost and restored since the last call, if anything.
	TakeLoss() (Loss, bool)
	// LostAt is when the store last lost data, or the zero time if the node knows of no loss.
	LostAt() time.Time
	// TakeEvictions is how often a counter has left the node's full copy since the last call.
	TakeEvictions() int64
}

// Recalled is what a node knows of a budget's counter without the store.
type Recalled struct {
	Used int64
	// Wait is the least time until the charge fits, in microseconds, and Reset that until the
	// counter is whole. Wait is 0 if the charge fits, or if the copy cannot tell when it will.
	Wait, Reset int64
	// IsExact says that no other node can have charged the counter since.
	IsExact bool
}

// Loss describes data that the store lost.
type Loss struct {
	// Copied counts the counters that this node had a copy of, and Restored those of them that
	// were newer than what the store, or another node, already had.
	Copied, Restored int64
}
