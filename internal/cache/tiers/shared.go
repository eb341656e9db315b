package tiers

import (
	"context"
	"time"
)

// LockTTL is how long the lock on a load lasts after its holder has stopped renewing it.
const LockTTL = 2 * time.Second

// Shared is the cache tier that all nodes have in common. An implementation must be safe for
// concurrent use, and must bound every call by a timeout of its own.
type Shared interface {
	// Join returns a cache's handle on the tier. Caches with the same name share their entries. The
	// listener is told of deletes until Remote.Leave is called.
	Join(name string, l Listener) Remote
	// Additions returns the shared Bloom filter of the ids that were added to the named filter.
	Additions(name string) Additions
}

// Listener is told when a cache's entries may have become invalid. Its methods may be called
// concurrently, and must not call the shared tier.
type Listener interface {
	// Deleted reports that another node has deleted the key.
	Deleted(key string)
	// Reset reports that any key may have been deleted.
	Reset()
	// Reverted reports that the shared tier may have lost deletes that it had accepted.
	Reverted()
}

// Slot identifies one cached value. A key may have several variants, and deleting the key deletes
// them all.
type Slot struct {
	Key string
	// Variant tells the values of one key apart. It must be empty, or have the same length in all
	// of a cache's slots.
	Variant string
}

// Mode says what Remote.Claim does if it finds no value.
type Mode string

// These are the modes of a claim.
const (
	// ReadOnly never grants a lease.
	ReadOnly Mode = "look"
	// Lock grants a lease only if no other node holds the slot's lock, and takes that lock.
	Lock Mode = "lock"
	// NoLock grants a lease at once, without making other nodes wait.
	NoLock Mode = "alone"
)

// EncodedEntry is an Entry in the form in which the shared tier stores it.
type EncodedEntry struct {
	// ID identifies the load that made the entry.
	ID string
	// Data is the encoded value.
	Data []byte
	// Age, Fresh and Keep have the same meanings as in Entry.
	Age, Fresh, Keep time.Duration
}

// Lease is the right to store a value in a slot. It becomes void if the key is deleted, which keeps
// a slow load from storing an outdated value.
type Lease struct {
	// Token identifies the lease's holder.
	Token string
	// Generation is the token that the key's values had to match when the lease was granted.
	// Deleting the key invalidates it.
	Generation string
	// Epoch is the token that all of the cache's values had to match when the lease was granted.
	// Clearing the cache invalidates it.
	Epoch string
}

// Remote is one cache's handle on the shared tier. It is safe for concurrent use, and all methods
// but Leave block on the network.
type Remote interface {
	// Claim returns the slot's entry, unless there is none or its ID equals seen. In that case it
	// returns a lease if the mode grants one, and otherwise neither.
	Claim(ctx context.Context, slot Slot, seen string, mode Mode) (*EncodedEntry, *Lease, error)
	// Renew extends a lease, and any lock that came with it, to LockTTL from now.
	Renew(ctx context.Context, slot Slot, lease *Lease) error
	// Complete ends a lease, and stores value if it is not nil and there is room for it. current is
	// false if the key was deleted while the lease was held.
	Complete(ctx context.Context, slot Slot, lease *Lease, value *EncodedEntry) (current bool, err error)
	// Delete removes the keys and tells the other nodes. With no keys, it only checks that the tier
	// is reachable.
	Delete(ctx context.Context, keys []string) error
	// Clear removes all of the cache's keys and tells the other nodes.
	Clear(ctx context.Context) error
	// Leave stops the calls to the cache's Listener.
	Leave()
}

// Additions is a Bloom filter of the ids that were added through any node. It is safe for
// concurrent use.
type Additions interface {
	// Era returns a token that changes whenever additions may have been lost.
	Era(ctx context.Context) (string, error)
	// Add records the ids with the given hashes.
	Add(ctx context.Context, hashes []uint64) error
	// Has reports whether an id with the given hash may have been added, and returns the token that
	// Era would return.
	Has(ctx context.Context, hash uint64) (has bool, era string, err error)
}

// AdditionBits is the number of bits in an Additions filter. It is part of the stored format.
const AdditionBits = 1 << 25

// Positions returns the bits of an Additions filter that represent a hash. They are part of the
// stored format.
func Positions(hash uint64) (bits [7]uint32) {
	for i := range bits {
		bits[i] = (uint32(hash) + uint32(i)*(uint32(hash>>32)|1)) % AdditionBits
	}
	return bits
}
