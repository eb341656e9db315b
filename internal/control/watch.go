package control

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/sleep"
)

const (
	// pollEvery is how soon a change through another control plane shows in this one.
	pollEvery   = 100 * time.Millisecond
	pollTimeout = 10 * time.Second
	maxWait     = 30 * time.Second
)

// news wakes the watchers.
type news struct {
	mu       sync.Mutex
	epoch    string
	revision int64
	// changed is closed, and replaced, when those change.
	changed chan struct{}
	ended   chan struct{}
	end     sync.Once
}

func (n *news) start() {
	n.changed = make(chan struct{})
	n.ended = make(chan struct{})
}

func (n *news) next() <-chan struct{} {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.changed
}

func (n *news) tell(h head) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.epoch != h.Epoch || n.revision != h.Revision {
		close(n.changed)
		n.epoch = h.Epoch
		n.revision = h.Revision
		n.changed = make(chan struct{})
	}
}

// LatestRevision is the latest that this control plane has seen.
func (p *Plane) LatestRevision() int64 {
	p.news.mu.Lock()
	defer p.news.mu.Unlock()
	return p.news.revision
}

// EndWaits answers the watchers, and holds no more.
func (p *Plane) EndWaits() { p.news.end.Do(func() { close(p.news.ended) }) }

// keepUp also settles what falls due, since reading does.
func (p *Plane) keepUp(ctx context.Context) {
	for tidied := time.Now(); sleep.For(ctx, pollEvery) == nil; {
		if p.schema.Load() == 0 {
			continue
		}
		ctx, cancel := context.WithTimeout(ctx, pollTimeout)
		_ = p.read(ctx, func(t *tx) error { // a watcher finds the failure for itself
			if t.err == nil {
				p.news.tell(t.head)
			}
			return nil
		})
		p.sumUpRefusals(ctx, false)
		if time.Since(tidied) >= tidyEvery {
			tidied, _ = time.Now(), p.tidy(ctx) // the next round tries again
		}
		cancel()
	}
}

// Watch implements fleet.Control.
func (p *Plane) Watch(ctx context.Context, c fleet.Cursor) (s fleet.State, err error) {
	timer := time.NewTimer(time.Duration(min(c.Wait, maxWait.Milliseconds())) * time.Millisecond)
	defer timer.Stop()
	for read := p.stateAfter; ; read = p.sharedStateAfter {
		changed := p.news.next()
		s, err = read(ctx, c)
		if err != nil || s.Release != nil || s.Revision != c.Revision {
			return s, err
		}
		select {
		case <-changed:
		case <-timer.C:
			return s, nil
		case <-p.news.ended:
			return s, nil
		case <-ctx.Done():
			return s, ctx.Err()
		}
	}
}

func (p *Plane) stateAfter(ctx context.Context, c fleet.Cursor) (s fleet.State, err error) {
	err = p.read(ctx, func(t *tx) error {
		s = t.after(c)
		return nil
	})
	return s, err
}

// sharedStateAfter lets the watchers that one change wakes read it once.
func (p *Plane) sharedStateAfter(ctx context.Context, c fleet.Cursor) (fleet.State, error) {
	key := fmt.Sprint(p.news.next(), c.Epoch, c.Revision, c.NeedsRelease, c.HasFile)
	s, err, _ := p.waking.Do(key, func() (any, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lockTimeout)
		defer cancel()
		return p.stateAfter(ctx, c)
	})
	return s.(fleet.State), err
}

func (t *tx) after(c fleet.Cursor) fleet.State {
	// A node that is ahead has seen changes that the database has since lost.
	s := fleet.State{Epoch: t.Epoch, Revision: t.Revision, Whole: c.Epoch != t.Epoch || c.Revision > t.Revision}
	if s.Whole {
		c.Revision = 0
	}
	if t.Enforced != 0 && (c.NeedsRelease || c.Revision < t.Released) {
		s.Release = t.currentRelease()
	}
	if c.Revision < t.Revision {
		skipped := map[bool]string{true: fleet.FileTable}[c.HasFile]
		s.Rows = list(
			t,
			`SELECT table_name, row_key, cells FROM table_rows WHERE revision > $1 AND table_name <> $2 AND (cells IS NOT NULL OR $1 > 0)`,
			with(c.Revision, skipped),
			func(r *fleet.RowChange) []any { return with(&r.Table, &r.Key, asJSON{&r.Cells}) },
		)
	}
	return s
}

type cachedRelease struct {
	*fleet.Release
	epoch    string
	released int64
}

// currentRelease is shared, and must not be changed.
func (t *tx) currentRelease() *fleet.Release {
	t.mu.Lock()
	cached := t.release
	t.mu.Unlock()
	if cached.epoch == t.Epoch && cached.released == t.Released {
		return cached.Release
	}
	version := func(number int64) (v fleet.Version) {
		var author string
		t.get(
			`SELECT number, author, document FROM versions WHERE number = $1`,
			with(number),
			&v.Number,
			&author,
			asJSON{&v.Document},
		)
		v.Starter = author == system.Name
		v.LacksRows = number == t.LacksRows
		return v
	}
	r := &fleet.Release{
		Enforced: version(t.Enforced),
		Rollout:  t.Rollout,
		Grants:   t.grants(),
		Forces:   t.Forces,
		Resets:   t.Resets,
	}
	if t.Rollout != nil {
		r.Candidate = new(version(t.Rollout.Version))
	}
	if t.err == nil {
		t.mu.Lock()
		t.release = cachedRelease{r, t.Epoch, t.Released}
		t.mu.Unlock()
	}
	return r
}
