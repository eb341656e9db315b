package redistier

import (
	"context"
	_ "embed"
	"errors"
	"strconv"
	"time"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/cache/tiers"
)

// ledgerSource keeps the account of what a namespace's caches have in Redis, for all nodes.
//
//go:embed ledger.lua
var ledgerSource string

const (
	// One value may take at most this part of the room, so that it cannot push out all others.
	largestPart = 4
	// evictionRounds bounds the time that one store spends on making room.
	evictionRounds = 4
	// These are about what Redis takes for a key besides its name and data, in it and in the ledger.
	valueOverhead, generationOverhead = 768, 320
)

var (
	errNoRoom        = errors.New("the cache has no room in Redis")
	errStillEvicting = errors.New("the cache has yet to make room in Redis")
)

// booking asks the ledger for room. One with no keys only asks whether what is there fits.
type booking struct {
	room int64
	// life is how long the ledger must last to outlive the keys.
	life time.Duration
	// keys has names and sizes in turn.
	keys []string
}

func (b *booking) add(name string, size int) {
	b.keys = append(b.keys, name, strconv.Itoa(size+3*len(name)))
}

// reserve records a value and its generation in the ledger before they are stored, and evicts the
// oldest keys to make room for them. After an error the value must not be stored.
func (t *Tier) reserve(ctx context.Context, generationKey, valueKey string, v *tiers.Packed) error {
	room, err := t.awaitRoom(ctx)
	if err != nil || room.values == unbounded {
		return err
	}
	if int64(len(v.Data)) > room.values/largestPart || room.values == 0 {
		return errNoRoom
	}
	b := booking{room: room.values, life: v.Keep + time.Minute}
	// Redis's allocator rounds a size up by as much as a quarter.
	b.add(valueKey, len(v.Data)+len(v.Data)/4+valueOverhead)
	// The generation comes after each of its values, since evicting it deletes them all.
	b.add(generationKey, generationOverhead)
	answer, err := t.askLedger(ctx, b, "0")
	if err != nil || answer[0] == "fits" {
		return err
	}
	if answer[0] == "full" {
		return errNoRoom
	}
	patience, cancel := context.WithTimeout(ctx, t.Timeout)
	defer cancel()
	return t.evictFor(ctx, patience, b)
}

// shrinkTo evicts until the caches fit in the room, or until the next survey is due.
func (t *Tier) shrinkTo(ctx context.Context, room int64) {
	patience, cancel := context.WithTimeout(ctx, surveyEvery)
	defer cancel()
	for patience.Err() == nil {
		if !errors.Is(t.evictFor(ctx, patience, booking{room: room}), errStillEvicting) {
			return // the next survey tries again after a failure
		}
	}
}

// evictFor makes a booking that may need room. A node's evictions take turns, since all would pick
// the same keys, and patience bounds the wait for that turn.
func (t *Tier) evictFor(ctx, patience context.Context, b booking) error {
	select {
	case t.evicting <- struct{}{}:
		defer func() { <-t.evicting }()
	case <-patience.Done():
		return patience.Err()
	}
	evicted := "0"
	for round := 0; ; round++ {
		answer, err := t.askLedger(ctx, b, evicted)
		switch {
		case err != nil || answer[0] == "fits":
			return err
		case answer[0] == "full":
			return errNoRoom
		case round == evictionRounds:
			return errStillEvicting
		}
		if err := t.unlink(ctx, answer[2:]); err != nil {
			return err
		}
		evicted = answer[1]
	}
}

func (t *Tier) askLedger(ctx context.Context, b booking, evicted string) ([]string, error) {
	args := []string{
		strconv.FormatInt(b.room, 10),
		evicted,
		strconv.FormatInt(time.Now().UnixMilli(), 10),
		millis(b.life),
	}
	return t.run(ctx, t.scripts.ledger, []string{t.prefix + ":ledger"}, append(args, b.keys...)...)
}

// unlink sends a command for each key, since on a Cluster they are in different slots.
func (t *Tier) unlink(ctx context.Context, keys []string) error {
	if len(keys) == 0 {
		return nil
	}
	return t.call(ctx, func(ctx context.Context, l *link) error {
		commands := make(rueidis.Commands, len(keys))
		for i, key := range keys {
			commands[i] = l.B().Unlink().Key(key).Build()
		}
		for _, result := range l.DoMulti(ctx, commands...) {
			if err := result.Error(); err != nil {
				return err
			}
		}
		return nil
	})
}
