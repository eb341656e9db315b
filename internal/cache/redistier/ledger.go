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

// ledgerSource is the script that maintains the ledger: a list in Redis of all keys that a
// namespace's caches have stored there, with their sizes. All nodes share the ledger.
//
//go:embed ledger.lua
var ledgerSource string

const (
	// One value may take at most 1/largestPart of the caches' memory in Redis, so that it cannot
	// evict all others.
	largestPart = 4
	// evictionRounds bounds how many batches of keys are evicted to make room for one value.
	evictionRounds = 4
	// valueOverhead and generationOverhead estimate the bytes that a value's key and a generation's
	// key take in Redis and in the ledger, besides their names and data.
	valueOverhead      = 768
	generationOverhead = 320
)

var (
	errNoRoom        = errors.New("the cache has no room in Redis")
	errStillEvicting = errors.New("the cache has yet to make room in Redis")
)

// reservation asks the ledger, which lists the cached keys and their sizes, for memory for new
// keys. With no keys, it only asks whether the keys that are already stored fit.
type reservation struct {
	// room is the number of bytes that all of the namespace's caches may use.
	room int64
	// ttl is how long the ledger must live in order to outlive the keys.
	ttl time.Duration
	// keys alternates the name of a key and its size.
	keys []string
}

// add appends a key. Its name counts three times: once in Redis, and twice in the ledger.
func (res *reservation) add(name string, size int) {
	res.keys = append(res.keys, name, strconv.Itoa(size+3*len(name)))
}

// reserve adds the sizes of a value's key and its generation key to the caches' memory ledger
// before they are stored, and evicts the oldest keys to make room for them. After an error the
// value must not be stored.
func (t *Tier) reserve(ctx context.Context, generationKey, valueKey string, v *tiers.EncodedEntry) error {
	room, err := t.awaitRoom(ctx)
	if err != nil || room.values == unbounded {
		return err
	}
	if int64(len(v.Data)) > room.values/largestPart || room.values == 0 {
		return errNoRoom
	}
	res := reservation{room: room.values, ttl: v.Keep + time.Minute}
	// Redis's allocator rounds a size up by as much as a quarter.
	res.add(valueKey, len(v.Data)+len(v.Data)/4+valueOverhead)
	// The generation is recorded after each of its values, so that it is evicted last: evicting a
	// generation invalidates all of its values.
	res.add(generationKey, generationOverhead)
	reply, err := t.callLedger(ctx, res, "0")
	if err != nil || reply[0] == "fits" {
		return err
	}
	if reply[0] == "full" {
		return errNoRoom
	}
	waitCtx, cancel := context.WithTimeout(ctx, t.Timeout)
	defer cancel()
	return t.evictFor(ctx, waitCtx, res)
}

// shrinkTo evicts keys until the caches use at most room bytes, or for at most surveyEvery.
func (t *Tier) shrinkTo(ctx context.Context, room int64) {
	waitCtx, cancel := context.WithTimeout(ctx, surveyEvery)
	defer cancel()
	for waitCtx.Err() == nil {
		if !errors.Is(t.evictFor(ctx, waitCtx, reservation{room: room}), errStillEvicting) {
			return // the next survey tries again after a failure
		}
	}
}

// evictFor asks the ledger for the memory in res, and evicts the oldest keys until res fits. A node
// runs one eviction at a time, since concurrent ones would all pick the same keys. waitCtx bounds
// the wait for that turn.
func (t *Tier) evictFor(ctx, waitCtx context.Context, res reservation) error {
	select {
	case t.evicting <- struct{}{}:
		defer func() { <-t.evicting }()
	case <-waitCtx.Done():
		return waitCtx.Err()
	}
	evicted := "0"
	for round := 0; ; round++ {
		reply, err := t.callLedger(ctx, res, evicted)
		switch {
		case err != nil || reply[0] == "fits":
			return err
		case reply[0] == "full":
			return errNoRoom
		case round == evictionRounds:
			return errStillEvicting
		}
		if err := t.unlink(ctx, reply[2:]); err != nil {
			return err
		}
		evicted = reply[1]
	}
}

// callLedger runs the ledger's script and returns its reply, which ledger.lua describes. evicted is
// the record number up to which the caller has deleted the keys.
func (t *Tier) callLedger(ctx context.Context, res reservation, evicted string) ([]string, error) {
	args := []string{
		strconv.FormatInt(res.room, 10),
		evicted,
		strconv.FormatInt(time.Now().UnixMilli(), 10),
		millis(res.ttl),
	}
	return t.run(ctx, t.scripts.ledger, []string{t.prefix + ":ledger"}, append(args, res.keys...)...)
}

// unlink deletes keys. It sends one command for each, since on a Cluster they are in different
// slots.
func (t *Tier) unlink(ctx context.Context, keys []string) error {
	if len(keys) == 0 {
		return nil
	}
	return t.call(ctx, func(ctx context.Context, conn *connection) error {
		commands := make(rueidis.Commands, len(keys))
		for i, key := range keys {
			commands[i] = conn.B().Unlink().Key(key).Build()
		}
		for _, result := range conn.DoMulti(ctx, commands...) {
			if err := result.Error(); err != nil {
				return err
			}
		}
		return nil
	})
}
