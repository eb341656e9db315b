package tiers

import (
	"context"
	"time"
)

// LockLife is how long the lock on a load outlives its holder.
const LockLife = 2 * time.Second

// Shared is the level that a fleet's nodes have in common. No call waits longer than its own timeout.
type Shared interface {
	// Join gives a cache its part, which is that of every cache with its name.
	Join(name string, l Listener) Remote
	Additions(name string) Additions
}

// Listener hears what other nodes have deleted.
type Listener interface {
	Deleted(key string)
	// Reset says that anything may have been.
	Reset()
	// Reverted says that the shared level may have lost deletes that it had taken.
	Reverted()
}

// Slot names one value. Deleting its key deletes every variant.
type Slot struct {
	Key string
	// Variant is empty, or has the same length in all of a cache's slots.
	Variant string
}

// Mode says what a claim is for.
type Mode string

// The modes.
const (
	Look Mode = "look"
	// Lock gets a lease only while no other node holds one.
	Lock Mode = "lock"
	// Alone gets a lease at once, which keeps no one else waiting.
	Alone Mode = "alone"
)

// Packed is an entry as it travels.
type Packed struct {
	ID               string
	Data             []byte
	Age, Fresh, Keep time.Duration
}

// Lease is the right to store a value, until its key is deleted.
type Lease struct{ Token, Generation, Epoch string }

// Remote is one cache's part of the shared level.
type Remote interface {
	// Claim gives the slot's value, unless its ID is seen, and else a lease if the mode allows.
	Claim(ctx context.Context, slot Slot, seen string, mode Mode) (*Packed, *Lease, error)
	Renew(ctx context.Context, slot Slot, lease *Lease) error
	// Settle ends a lease, and stores any value that there is room for. current is false
	// if the key was deleted meanwhile.
	Settle(ctx context.Context, slot Slot, lease *Lease, value *Packed) (current bool, err error)
	Delete(ctx context.Context, keys []string) error
	Clear(ctx context.Context) error
	Leave()
}

// Additions is a Bloom filter of the ids that were added through any node.
type Additions interface {
	// Era changes whenever additions may have been lost.
	Era(ctx context.Context) (string, error)
	Add(ctx context.Context, hashes []uint64) error
	Has(ctx context.Context, hash uint64) (has bool, era string, err error)
}

// AdditionBits is the size of Additions, which is stored data, as Positions is.
const AdditionBits = 1 << 25

// Positions are the bits of Additions that stand for a hash.
func Positions(hash uint64) (bits [7]uint32) {
	for i := range bits {
		bits[i] = (uint32(hash) + uint32(i)*(uint32(hash>>32)|1)) % AdditionBits
	}
	return bits
}
