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
