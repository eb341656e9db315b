// Package follow is a node's side of the control plane. It watches for versions,
// keeps the last good one on disk, and reports back. No decision waits for any of that.
package follow

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	mathrand "math/rand/v2"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/agent/stats"
	"github.com/weirhq/weir/internal/api/client"
	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/reload"
)

const (
	// DefaultStaleAfter is how long a node may go without its control plane before it says so.
	DefaultStaleAfter = 5 * time.Minute
	// Timeout bounds a report.
	Timeout = 20 * time.Second

	longestWatch = 5 * time.Second
	// A watch that is this late goes to the next control plane. Each time it then gets twice as long, in case a large table is the cause.
	leastPatience, mostPatience = 2 * time.Second, 2 * time.Minute
	// startPatience is how long a node that has a copy waits for a newer one before it serves.
	startPatience            = 2 * time.Second
	leastPause, longestPause = 100 * time.Millisecond, 2 * time.Second
)

// Options configure a Follower.
type Options struct {
	Control      fleet.Control
	Name, Region string
	// DataDir is empty to keep nothing on disk.
	DataDir    string
	StaleAfter time.Duration
	Logger     *slog.Logger
	// HasFile says that Pin gives the policy, and the control plane only exemptions and tables.
	HasFile bool
	// OnVersion hears of each one that comes to be enforced.
	OnVersion func(engine.Version)
	// OnForces hears of all that operators have forced, whenever that may have changed.
	OnForces func([]fleet.Force)
	// Describe adds to a report what only the node's other parts know. It may be nil.
	Describe func(*fleet.Detail)
}

// Follower is safe for concurrent use.
type Follower struct {
	Options
	// Events logs each one, and keeps those for the audit log until they are delivered.
	Events *event.Sink
	// Saves hears of the follower's own failures to write to the data dir. Give it the node's
	// others too, and reports will have them.
	Saves *event.Saves
	// Activity must be the engine's observer, for reports to have its counts.
	Activity *stats.Recorder
	policy   *reload.Policy
	instance string
	outbox   *outbox
	spool    *spool
	ledger   *ledger
	// reporting is a lock.
	reporting chan struct{}
	health    event.Health
	// reportNow and planned each wake a loop.
	reportNow, planned chan struct{}

	// These are the watcher's own.
	patience         time.Duration
	refused, failing bool
	// resetsDone is the upkeep's own.
	resetsDone map[string]bool

	began time.Time
	// status is kept apart, so that asking for it never waits for a large table.
	status atomic.Pointer[snapshot]

	// mu is released with unlock, after any change.
	mu     sync.Mutex
	cursor fleet.Cursor
	// wanted was sent last, and kept.Release is the part of it, or of an earlier one, that is in force.
	wanted fleet.Release
	kept   kept
	file   *pinned
	// gateway is nil on a node without one, and reads are the attributes that it needs.
	gateway *fleet.GatewayNames
	reads   []string
	// hasPlan says that some version is in force.
	hasPlan bool
	// holding says that the control plane has lost its data, and is not being followed.
	holding bool
	// saveError is why the copy on disk is out of date, or nil. triedAt is when it was last written.
	saveError error
	triedAt   time.Time
	// room is how many bytes of changes the copy on disk takes before it is written anew.
	room    int
	refusal string
	heard   time.Time
	stale   bool
	uses    uses
	// taken is closed, and replaced, when a state has been taken in.
	taken chan struct{}

	started bool
	stop    context.CancelFunc
	running sync.WaitGroup
}

// New does nothing yet but take events. Close it when done.
func New(options Options) *Follower {
	options.StaleAfter = cmp.Or(options.StaleAfter, DefaultStaleAfter)
	f := &Follower{
		Options:   options,
		instance:  rand.Text(),
		cursor:    fleet.Cursor{NeedsRelease: true, HasFile: options.HasFile},
		heard:     time.Now(),
		began:     time.Now(),
		reportNow: make(chan struct{}, 1),
		planned:   make(chan struct{}, 1),
		taken:     make(chan struct{}),
		stop:      func() {},
	}
	f.Saves = &event.Saves{}
	f.outbox = newOutbox(f.Saves.Failure(event.SaveFailed))
	f.spool = openSpool(options.DataDir, f.outbox, options.Logger)
	f.ledger = openLedger(options.DataDir, f.instance, f.outbox, options.Logger)
	f.reporting = make(chan struct{}, 1)
	f.Activity = stats.New(
		stats.Options{Node: options.Name, Region: options.Region, History: true, DataDir: options.DataDir},
	)
	log := event.Log(options.Logger)
	f.Events = event.NewSink(func(e event.Event) {
		if e.Kind.IsAudited() {
			f.spool.add(f.Name, e)
			wake(f.reportNow)
		}
		log(e)
	})
	f.Saves.Events = f.Events
	f.health = event.Health{Events: f.Events, Failing: event.ControlFailing, Recovered: event.ControlRecovered}
	return f
}

func wake(loop chan struct{}) {
	select {
	case loop <- struct{}{}:
	default:
	}
}

// Attach gives the follower what it keeps up to date, and puts in force any copy from the disk.
func (f *Follower) Attach(policy *reload.Policy) {
	f.mu.Lock()
	defer f.unlock()
	f.policy = policy
	if f.load() {
		f.cursor.Epoch = f.kept.Epoch
		f.cursor.Revision = f.kept.Revision
		f.wanted = f.kept.Release
		f.adopt()
	}
}

// HasVersion reports whether one is in force.
func (f *Follower) HasVersion() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.hasPlan
}

// ErrNoVersion says that the control plane has not answered, and the node has no copy.
var ErrNoVersion = errors.New("the control plane has not answered, and there is no policy from an earlier run")

// First returns once a version is in force: the control plane's, or if that is
// slow to answer, the copy. With neither, it tries until the context ends.
func (f *Follower) First(ctx context.Context) error {
	if f.HasVersion() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, startPatience)
		defer cancel()
	}
	for pause := leastPause; ; pause = min(2*pause, longestPause) {
		err := f.watchOnce(ctx, 0)
		f.mu.Lock()
		hasPlan := f.hasPlan
		refusal := f.refusal
		f.mu.Unlock()
		switch answer, refused := errors.AsType[httperr.Problem](err); {
		case hasPlan:
			return nil
		case err == nil && refusal != "":
			return errors.New(refusal)
		case client.IsUnauthorized(err):
			return fmt.Errorf(
				"the control plane refused this node: %w; it needs a token from `weir token create NAME --role node`",
				err,
			)
		case refused && answer.Status < http.StatusInternalServerError:
			return fmt.Errorf("the control plane refused this node: %w", err)
		case sleep.For(ctx, pause) != nil:
			return errors.Join(ErrNoVersion, err)
		}
	}
}

// Start goes on in the background, until Stop.
func (f *Follower) Start() {
	f.started = true
	f.outbox.open()
	var ctx context.Context
	ctx, f.stop = context.WithCancel(context.Background())
	f.running.Go(func() { f.watch(ctx) })
	f.running.Go(func() { f.keepUp(ctx) })
	f.running.Go(func() { f.keepReporting(ctx) })
}

func (f *Follower) watch(ctx context.Context) {
	pause := leastPause
	wait := min(longestWatch, f.StaleAfter/3)
	// After a failure the next call does not wait, so that a recovery shows at once.
	for next := wait; ctx.Err() == nil; {
		if f.watchOnce(ctx, next) == nil {
			pause = leastPause
			next = wait
		} else if sleep.For(ctx, pause/2+mathrand.N(pause/2)) == nil {
			pause = min(2*pause, longestPause)
			next = 0
		}
	}
}

func (f *Follower) watchOnce(ctx context.Context, wait time.Duration) error {
	f.mu.Lock()
	cursor := f.cursor
	f.mu.Unlock()
	cursor.Wait = wait.Milliseconds()
	cursor.Patience = max(f.patience, leastPatience)
	state, err := f.Control.Watch(ctx, cursor)
	refused := client.IsUnauthorized(err)
	if refused && !f.refused && f.failing {
		f.Events.Failure(event.ControlFailing)(err) // the outage that is in the log has become another
	}
	f.refused = refused
	f.failing = err != nil
	if !errors.Is(ctx.Err(), context.Canceled) {
		f.health.Note(err)
	}
	if errors.Is(err, client.ErrSlow) {
		f.patience = min(2*cursor.Patience, mostPatience)
	} else if err == nil {
		f.patience = 0
		f.take(state)
	}
	return err
}

// Await returns once the node has taken in that revision, with its status.
func (f *Follower) Await(ctx context.Context, revision int64) fleet.Status {
	for {
		f.mu.Lock()
		done := f.cursor.Revision >= revision
		taken := f.taken
		f.mu.Unlock()
		if done {
			return f.Status()
		}
		select {
		case <-taken:
		case <-ctx.Done():
			return f.Status()
		}
	}
}

// Stop comes before the engine is closed.
func (f *Follower) Stop() {
	f.stop()
	f.running.Wait()
	if f.policy != nil {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.uses.emit(f.Events, f.policy.Engine.Plan(), true)
	}
}

// Close comes after the engine's, whose last events it tries to deliver. A follower that never
// started says nothing to the control plane, so that a start that fails leaves no trace there.
func (f *Follower) Close() {
	f.Events.Close()
	f.Activity.Close()
	defer f.outbox.retry()
	if f.started {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		// A report has one slice, and the last must be that of the last moments.
		for more := f.Activity.Delivered(nil); more; {
			more = f.report(ctx, routine) == nil && f.Activity.Delivered(nil)
		}
		_ = f.report(ctx, leaving) // events and usage stay on disk for the next start
	}
}
