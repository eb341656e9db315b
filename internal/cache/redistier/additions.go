package redistier

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/weirhq/weir/internal/cache/tiers"
)

const (
	// additionsTTL is how long a filter's bitmap is kept after the last node has stopped using it.
	additionsTTL = 30 * 24 * time.Hour
	// markBits is the size of the random number, or mark, at the start of the bitmap. A new mark
	// shows that Redis lost the bitmap and it was created again.
	markBits = 48
	// addBatch is the most ids that one command adds.
	addBatch = 256
	// additionsSize is the number of bytes that Redis's allocator takes for the bitmap.
	additionsSize = 5 << 20
)

// additions implements tiers.Additions as a bitmap in one Redis key.
type additions struct {
	*Tier
	key string
}

// Additions returns the shared Bloom filter of the ids that were added to the named filter. It does
// no I/O.
func (t *Tier) Additions(name string) tiers.Additions {
	return additions{t, t.prefix + ":" + name + ":added"}
}

// checkRoom returns errNoRoom if the bitmap does not exist and Redis has no room to create it.
func (a additions) checkRoom(ctx context.Context) error {
	room, err := a.awaitRoom(ctx)
	if err != nil || room.spare >= additionsSize {
		return err
	}
	var mark []int64
	err = a.call(ctx, func(ctx context.Context, conn *connection) (err error) {
		get := conn.B().Arbitrary("BITFIELD_RO").Keys(a.key).Args("GET", "u48", "0")
		mark, err = conn.Do(ctx, get.Build()).AsIntSlice()
		return err
	})
	if err == nil && mark[0] == 0 {
		return errNoRoom
	}
	return err
}

// Era returns a token that changes whenever Redis may have lost added ids: the connection's id
// followed by the random mark that starts the bitmap. The id is included because a failover keeps
// the mark but may lose the latest additions. Era blocks on Redis, and creates the bitmap if
// needed.
func (a additions) Era(ctx context.Context) (era string, err error) {
	if err := a.checkRoom(ctx); err != nil {
		return "", err
	}
	err = a.call(ctx, func(ctx context.Context, conn *connection) error {
		lastBit := strconv.Itoa(markBits + tiers.AdditionBits - 1)
		args := []string{strconv.FormatInt(1+rand.Int64N(1<<markBits-1), 10), millis(additionsTTL), lastBit}
		mark, err := a.scripts.era.Exec(ctx, conn.Client, []string{a.key}, args).AsStrSlice()
		if err == nil {
			era = conn.id + mark[0]
		}
		return err
	})
	return era, err
}

// Add sets the bits of each hash, and blocks on Redis. It does nothing if there is no room for a
// bitmap.
func (a additions) Add(ctx context.Context, hashes []uint64) error {
	if len(hashes) == 0 {
		return nil
	}
	err := a.checkRoom(ctx)
	if errors.Is(err, errNoRoom) {
		return nil // without a bitmap every node passes every id
	}
	if err != nil {
		return err
	}
	for batch := range slices.Chunk(hashes, addBatch) {
		err := a.call(ctx, func(ctx context.Context, conn *connection) error {
			set := conn.B().Arbitrary("BITFIELD").Keys(a.key)
			for _, hash := range batch {
				for _, bit := range tiers.Positions(hash) {
					set = set.Args("SET", "u1", strconv.Itoa(markBits+int(bit)), "1")
				}
			}
			return conn.Do(ctx, set.Build()).Error()
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// Has asks Redis whether all bits of the hash are set. It also returns the token that Era would
// return, read in the same command.
func (a additions) Has(ctx context.Context, hash uint64) (has bool, era string, err error) {
	err = a.call(ctx, func(ctx context.Context, conn *connection) error {
		get := conn.B().Arbitrary("BITFIELD_RO").Keys(a.key).Args("GET", "u48", "0")
		for _, bit := range tiers.Positions(hash) {
			get = get.Args("GET", "u1", strconv.Itoa(markBits+int(bit)))
		}
		bits, err := conn.Do(ctx, get.Build()).AsIntSlice()
		if err == nil {
			has = !slices.Contains(bits[1:], 0)
			era = conn.id + strconv.FormatInt(bits[0], 10)
		}
		return err
	})
	return has, era, err
}
