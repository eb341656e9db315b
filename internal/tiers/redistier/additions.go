package redistier

import (
	"context"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/weirhq/weir/internal/tiers"
)

const (
	// additionsLife is how long they are kept after their last node has gone.
	additionsLife = 30 * 24 * time.Hour
	// The bitmap starts with a random mark, which tells it from any that was lost.
	markBits = 48
	addBatch = 256
)

type additions struct {
	*Tier
	key string
}

// Additions implements tiers.Shared.
func (t *Tier) Additions(name string) tiers.Additions {
	return additions{t, t.prefix + ":" + name + ":added"}
}

// Era has the link in it, since a failover keeps the mark and may lose the last additions.
func (a additions) Era(ctx context.Context) (era string, err error) {
	err = a.call(ctx, func(ctx context.Context, l *link) error {
		args := []string{strconv.FormatInt(1+rand.Int64N(1<<markBits-1), 10), millis(additionsLife)}
		mark, err := a.scripts.era.Exec(ctx, l.Client, []string{a.key}, args).AsStrSlice()
		if err == nil {
			era = l.id + mark[0]
		}
		return err
	})
	return era, err
}

func (a additions) Add(ctx context.Context, hashes []uint64) error {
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
