package redistier

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/rueidis"
	"golang.org/x/sync/errgroup"

	"github.com/weirhq/weir/internal/cache/tiers"
)

// epochTTL is how long a cache's values stay valid after its last node has gone. It is the TTL of
// the epoch, the token that all of the cache's values must match.
const epochTTL = 24 * time.Hour

// remote implements tiers.Remote for one cache. A stored value is valid only while it matches two
// random tokens: the cache's epoch, and its key's generation. Removing the generation therefore
// deletes the key, and removing the epoch clears the cache, even if Redis does so by eviction.
type remote struct {
	*Tier
	// name is the cache's name. id is random, and marks the messages that this handle publishes.
	name, id string
	listener tiers.Listener

	// refreshing is held while the epoch is read from Redis.
	refreshing sync.Mutex
	// epoch is the epoch that was last read, or nil if none has been.
	epoch atomic.Pointer[epoch]
	// clears counts the times that the cache is known to have been cleared.
	clears atomic.Int64
}

// epoch is a cache's epoch token, with the connection and the count of clears at the time it was
// read. The token is trusted only while both are unchanged.
type epoch struct {
	token  string
	conn   *connection
	clears int64
}

// Join registers a cache, and returns its handle on the tier. It blocks to read the cache's epoch
// if Redis is connected. The name must have no spaces or braces.
func (t *Tier) Join(name string, listener tiers.Listener) tiers.Remote {
	r := &remote{Tier: t, name: name, id: rand.Text(), listener: listener}
	t.mu.Lock()
	t.remotes = append(t.remotes, r)
	t.mu.Unlock()
	r.refresh(context.Background())
	return r
}

// Leave unregisters the cache, whose listener then gets no further messages.
func (r *remote) Leave() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.remotes = slices.DeleteFunc(r.remotes, func(other *remote) bool { return other == r })
}

func millis(d time.Duration) string { return strconv.FormatInt(d.Milliseconds(), 10) }

func (r *remote) epochKey() []string { return []string{r.prefix + ":" + r.name + ":epoch"} }

// invalidateEpoch handles a clear: it marks the node's copy of the cache's epoch token as outdated,
// and empties the node's memory. It must not call Redis, since it runs on the goroutine that reads
// messages.
func (r *remote) invalidateEpoch() {
	r.clears.Add(1)
	r.listener.Reset()
}

// known returns the cache's epoch token without I/O, or nil if a clear or a reconnection may have
// outdated it.
func (r *remote) known() *epoch {
	if e := r.epoch.Load(); e != nil && e.conn == r.conn.Load() && e.clears == r.clears.Load() {
		return e
	}
	return nil
}

// refresh reads the epoch from Redis, and empties the node's memory if deletes may have been
// missed.
func (r *remote) refresh(ctx context.Context) {
	r.refreshing.Lock()
	defer r.refreshing.Unlock()
	r.readEpoch(ctx)
}

// readEpoch does the work of refresh. The caller must hold r.refreshing.
func (r *remote) readEpoch(ctx context.Context) {
	old := r.epoch.Load()
	now := &epoch{conn: r.conn.Load(), clears: r.clears.Load()}
	// On a new connection no further deletes are missed, so memory is cleared now, even if Redis
	// turns out to be too full to store an epoch.
	if now.conn != nil && (old == nil || old.conn != now.conn) {
		old = &epoch{conn: now.conn, clears: -1}
		r.epoch.Store(old)
		r.listener.Reset()
	}
	reply, err := r.run(ctx, r.scripts.epoch, r.epochKey(), rand.Text(), millis(epochTTL))
	if err != nil || now.conn == nil {
		return
	}
	now.token = reply[0]
	r.epoch.Store(now)
	if old.clears == now.clears && old.token != now.token {
		r.listener.Reset() // Redis has lost its data, or the message about a clear was missed
	}
}

// current returns the cache's epoch token, and reads it from Redis if it is not known. It returns
// nil if that fails.
func (r *remote) current(ctx context.Context) *epoch {
	if e := r.known(); e != nil || !r.Up() {
		return e
	}
	r.refreshing.Lock()
	defer r.refreshing.Unlock()
	if r.known() == nil {
		r.readEpoch(ctx)
	}
	return r.known()
}

// keys returns the Redis keys of a slot's generation, value and lock, in that order. The cache key
// is hashed, which keeps users' text out of the key names.
func (r *remote) keys(slot tiers.Slot) []string {
	digest := sha256.Sum256([]byte(slot.Key))
	base := r.prefix + ":" + r.name + ":{" + hex.EncodeToString(digest[:16]) + "}:"
	variant := hex.EncodeToString([]byte(slot.Variant))
	return []string{base + "g", base + "v" + variant, base + "l" + variant}
}

// Claim implements tiers.Remote. If Redis has no room, it returns errNoRoom in place of a lease.
func (r *remote) Claim(
	ctx context.Context,
	slot tiers.Slot,
	seen string,
	mode tiers.Mode,
) (*tiers.EncodedEntry, *tiers.Lease, error) {
	e := r.current(ctx)
	if e == nil {
		return nil, nil, errDown
	}
	// When Redis is full, only read: even a lock takes memory.
	isFull := r.isFull()
	if isFull {
		mode = tiers.ReadOnly
	}
	token := rand.Text()
	reply, err := r.run(ctx, r.scripts.claim, r.keys(slot), e.token, seen, string(mode), token, millis(tiers.LockTTL))
	switch {
	case err == nil && len(reply) == 0 && isFull:
		return nil, nil, errNoRoom
	case err != nil || len(reply) == 0:
		return nil, nil, err
	case len(reply) == 1:
		return nil, &tiers.Lease{Token: token, Generation: reply[0], Epoch: e.token}, nil
	}
	// The reply is the value's id, data, fresh time, keep time and remaining time to live.
	span := func(i int) time.Duration {
		n, _ := strconv.ParseInt(reply[i], 10, 64) // a malformed time counts as expired
		return time.Duration(n) * time.Millisecond
	}
	return &tiers.EncodedEntry{
		ID:    reply[0],
		Data:  []byte(reply[1]),
		Fresh: span(2),
		Keep:  span(3),
		Age:   span(3) - span(4),
	}, nil, nil
}

// Renew implements tiers.Remote.
func (r *remote) Renew(ctx context.Context, slot tiers.Slot, lease *tiers.Lease) error {
	_, err := r.run(ctx, r.scripts.renew, r.keys(slot), lease.Generation, lease.Token, millis(tiers.LockTTL))
	return err
}

// Complete implements tiers.Remote. It stores the value only if the ledger has room for it.
func (r *remote) Complete(
	ctx context.Context,
	slot tiers.Slot,
	lease *tiers.Lease,
	v *tiers.EncodedEntry,
) (bool, error) {
	keys := r.keys(slot)
	args := []string{lease.Generation, lease.Token}
	if v != nil && r.reserve(ctx, keys[0], keys[1], v) != nil {
		reply, err := r.run(ctx, r.scripts.discard, keys, append(args, millis(tiers.LockTTL))...)
		return len(reply) > 0, err
	}
	if v != nil {
		keep := max(v.Keep, time.Millisecond)
		args = append(args, lease.Epoch, v.ID, rueidis.BinaryString(v.Data), millis(v.Fresh), millis(keep))
	}
	reply, err := r.run(ctx, r.scripts.complete, keys, args...)
	return len(reply) > 0, err
}

// message formats a message for other nodes, which Tier.handleMessage parses.
func (r *remote) message(verb, key string) string {
	return verb + " " + r.id + " " + r.name + " " + key
}

// Delete implements tiers.Remote. With no keys, it only checks that Redis is connected.
func (r *remote) Delete(ctx context.Context, keys []string) error {
	if !r.Up() {
		return errDown
	}
	var all errgroup.Group
	all.SetLimit(maxCalls / 8)
	for _, key := range keys {
		all.Go(func() error {
			_, err := r.run(ctx, r.scripts.remove, r.keys(tiers.Slot{Key: key})[:2], r.prefix, r.message("delete", key))
			return err
		})
	}
	return all.Wait()
}

// Clear implements tiers.Remote by removing the cache's epoch token, which invalidates every value.
func (r *remote) Clear(ctx context.Context) error {
	_, err := r.run(ctx, r.scripts.remove, r.epochKey(), r.prefix, r.message("clear", ""))
	if err == nil {
		r.invalidateEpoch()
	}
	return err
}
