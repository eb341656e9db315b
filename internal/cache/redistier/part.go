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

// epochLife is how long a cache's values count after its last node has gone.
const epochLife = 24 * time.Hour

// part is one cache's. A value counts only under the cache's epoch and its key's
// generation, which are random, so that to lose or replace either deletes it.
type part struct {
	*Tier
	name, id string
	listener tiers.Listener

	refreshing sync.Mutex
	// epoch is nil while it is not known.
	epoch atomic.Pointer[epoch]
	// doubts counts the clearings heard of.
	doubts atomic.Int64
}

type epoch struct {
	token  string
	link   *link
	doubts int64
}

// Join implements tiers.Shared. The name has no spaces or braces.
func (t *Tier) Join(name string, l tiers.Listener) tiers.Remote {
	p := &part{Tier: t, name: name, id: rand.Text(), listener: l}
	t.mu.Lock()
	t.parts = append(t.parts, p)
	t.mu.Unlock()
	p.refresh(context.Background())
	return p
}

func (p *part) Leave() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.parts = slices.DeleteFunc(p.parts, func(other *part) bool { return other == p })
}

func millis(d time.Duration) string { return strconv.FormatInt(d.Milliseconds(), 10) }

func (p *part) epochKey() []string { return []string{p.prefix + ":" + p.name + ":epoch"} }

// doubt must not call Redis, since it runs where messages are read.
func (p *part) doubt() {
	p.doubts.Add(1)
	p.listener.Reset()
}

// known gives the epoch, unless a clearing or a lost link has put it in doubt.
func (p *part) known() *epoch {
	if e := p.epoch.Load(); e != nil && e.link == p.link.Load() && e.doubts == p.doubts.Load() {
		return e
	}
	return nil
}

// refresh reads the epoch, and clears the node's memory if deletes may have been missed.
func (p *part) refresh(ctx context.Context) {
	p.refreshing.Lock()
	defer p.refreshing.Unlock()
	p.readEpoch(ctx)
}

func (p *part) readEpoch(ctx context.Context) {
	old := p.epoch.Load()
	now := &epoch{link: p.link.Load(), doubts: p.doubts.Load()}
	// A new link misses no more deletes, even if Redis is too full to hold an epoch.
	if now.link != nil && (old == nil || old.link != now.link) {
		old = &epoch{link: now.link, doubts: -1}
		p.epoch.Store(old)
		p.listener.Reset()
	}
	answer, err := p.run(ctx, p.scripts.epoch, p.epochKey(), rand.Text(), millis(epochLife))
	if err != nil || now.link == nil {
		return
	}
	now.token = answer[0]
	p.epoch.Store(now)
	if old.doubts == now.doubts && old.token != now.token {
		p.listener.Reset() // Redis has lost its data, or a message has gone astray
	}
}

func (p *part) current(ctx context.Context) *epoch {
	if e := p.known(); e != nil || !p.Up() {
		return e
	}
	p.refreshing.Lock()
	defer p.refreshing.Unlock()
	if p.known() == nil {
		p.readEpoch(ctx)
	}
	return p.known()
}

// keys are those of the generation, the value and the lock. The digest keeps users' text out of them.
func (p *part) keys(slot tiers.Slot) []string {
	digest := sha256.Sum256([]byte(slot.Key))
	base := p.prefix + ":" + p.name + ":{" + hex.EncodeToString(digest[:16]) + "}:"
	variant := hex.EncodeToString([]byte(slot.Variant))
	return []string{base + "g", base + "v" + variant, base + "l" + variant}
}

func (p *part) Claim(
	ctx context.Context,
	slot tiers.Slot,
	seen string,
	mode tiers.Mode,
) (*tiers.Packed, *tiers.Lease, error) {
	e := p.current(ctx)
	if e == nil {
		return nil, nil, errDown
	}
	// Even a lock takes room.
	isFull := p.isFull()
	if isFull {
		mode = tiers.Look
	}
	token := rand.Text()
	answer, err := p.run(ctx, p.scripts.claim, p.keys(slot), e.token, seen, string(mode), token, millis(tiers.LockLife))
	switch {
	case err == nil && len(answer) == 0 && isFull:
		return nil, nil, errNoRoom
	case err != nil || len(answer) == 0:
		return nil, nil, err
	case len(answer) == 1:
		return nil, &tiers.Lease{Token: token, Generation: answer[0], Epoch: e.token}, nil
	}
	span := func(i int) time.Duration {
		n, _ := strconv.ParseInt(answer[i], 10, 64) // a time that is no number is up
		return time.Duration(n) * time.Millisecond
	}
	return &tiers.Packed{
		ID:    answer[0],
		Data:  []byte(answer[1]),
		Fresh: span(2),
		Keep:  span(3),
		Age:   span(3) - span(4),
	}, nil, nil
}

func (p *part) Renew(ctx context.Context, slot tiers.Slot, lease *tiers.Lease) error {
	_, err := p.run(ctx, p.scripts.renew, p.keys(slot), lease.Generation, lease.Token, millis(tiers.LockLife))
	return err
}

func (p *part) Settle(ctx context.Context, slot tiers.Slot, lease *tiers.Lease, v *tiers.Packed) (bool, error) {
	keys := p.keys(slot)
	args := []string{lease.Generation, lease.Token}
	if v != nil && p.reserve(ctx, keys[0], keys[1], v) != nil {
		answer, err := p.run(ctx, p.scripts.forgo, keys, append(args, millis(tiers.LockLife))...)
		return len(answer) > 0, err
	}
	if v != nil {
		args = append(
			args,
			lease.Epoch,
			v.ID,
			rueidis.BinaryString(v.Data),
			millis(v.Fresh),
			millis(max(v.Keep, time.Millisecond)),
		)
	}
	answer, err := p.run(ctx, p.scripts.settle, keys, args...)
	return len(answer) > 0, err
}

func (p *part) message(verb, key string) string { return verb + " " + p.id + " " + p.name + " " + key }

// Delete with no keys says whether it is worth trying.
func (p *part) Delete(ctx context.Context, keys []string) error {
	if !p.Up() {
		return errDown
	}
	var all errgroup.Group
	all.SetLimit(maxCalls / 8)
	for _, key := range keys {
		all.Go(func() error {
			_, err := p.run(ctx, p.scripts.remove, p.keys(tiers.Slot{Key: key})[:2], p.prefix, p.message("delete", key))
			return err
		})
	}
	return all.Wait()
}

func (p *part) Clear(ctx context.Context) error {
	_, err := p.run(ctx, p.scripts.remove, p.epochKey(), p.prefix, p.message("clear", ""))
	if err == nil {
		p.doubt()
	}
	return err
}
