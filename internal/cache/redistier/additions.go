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
	// additionsLife is how long they are kept after their last node has gone.
	additionsLife = 30 * 24 * time.Hour
	// The bitmap starts with a random mark, which tells it from any that was lost.
	markBits = 48
	addBatch = 256
	// additionsSize is what Redis's allocator takes for the bitmap.
	additionsSize = 5 << 20
)

type additions struct {
	*Tier
	key string
}

// Additions implements tiers.Shared.
func (t *Tier) Additions(name string) tiers.Additions {
	return additions{t, t.prefix + ":" + name + ":added"}
}

// checkRoom gives errNoRoom if there is no bitmap, and no room to make one.
func (a additions) checkRoom(ctx context.Context) error {
	room, err := a.awaitRoom(ctx)
	if err != nil || room.spare >= additionsSize {
		return err
	}
	var mark []int64
	err = a.call(ctx, func(ctx context.Context, l *link) (err error) {
		mark, err = l.Do(ctx, l.B().Arbitrary("BITFIELD_RO").Keys(a.key).Args("GET", "u48", "0").Build()).AsIntSlice()
		return err
	})
	if err == nil && mark[0] == 0 {
		return errNoRoom
	}
	return err
}

// Era has the link in it, since a failover keeps the mark and may lose the last additions.
func (a additions) Era(ctx context.Context) (era string, err error) {
	if err := a.checkRoom(ctx); err != nil {
		return "", err
	}
	err = a.call(ctx, func(ctx context.Context, l *link) error {
		lastBit := strconv.Itoa(markBits + tiers.AdditionBits - 1)
		args := []string{strconv.FormatInt(1+rand.Int64N(1<<markBits-1), 10), millis(additionsLife), lastBit}
		mark, err := a.scripts.era.Exec(ctx, l.Client, []string{a.key}, args).AsStrSlice()
		if err == nil {
			era = l.id + mark[0]
		}
		return err
	})
	return era, err
}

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
		err := a.call(ctx, func(ctx context.Context, l *link) error {
			set := l.B().Arbitrary("BITFIELD").Keys(a.key)
			for _, hash := range batch {
				for _, bit := range tiers.Positions(hash) {
					set = set.Args("SET", "u1", strconv.Itoa(markBits+int(bit)), "1")
				}
			}
			return l.Do(ctx, set.Build()).Error()
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (a additions) Has(ctx context.Context, hash uint64) (has bool, era string, err error) {
	err = a.call(ctx, func(ctx context.Context, l *link) error {
		get := l.B().Arbitrary("BITFIELD_RO").Keys(a.key).Args("GET", "u48", "0")
		for _, bit := range tiers.Positions(hash) {
			get = get.Args("GET", "u1", strconv.Itoa(markBits+int(bit)))
		}
		bits, err := l.Do(ctx, get.Build()).AsIntSlice()
		if err == nil {
			has, era = !slices.Contains(bits[1:], 0), l.id+strconv.FormatInt(bits[0], 10)
		}
		return err
	})
	return has, era, err
}
