// Package follow is a node's side of the control plane. It watches for new policy versions, keeps
// the last good version on disk, and reports back. Decisions never wait for any of this.
//
// follow.go has the Follower and its life cycle, which runs three loops:
//
//   - watch.go fetches changes. adopt.go and rows.go apply them, pin.go applies a node's own
//     policy file, and saved.go keeps the copy on disk.
//   - report.go sends reports, with the status from status.go. Audit events wait for delivery in
//     spool.go, and the usage of models in ledger.go and ledger_log.go. Both write their files
//     through outbox.go.
//   - upkeep.go does the timed work, such as auditing the use of exemptions (exemptions.go).
package follow

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/agent/stats"
	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/reload"
)

const (
	// DefaultStaleAfter is the default for Options.StaleAfter.
	DefaultStaleAfter = 5 * time.Minute
	// Timeout bounds the sending of one report.
	Timeout = 20 * time.Second

	// maxWatchWait is the longest that the control plane is asked to hold a watch open.
	maxWatchWait = 5 * time.Second
	// A watch fails over to the next control plane if its response is later than a timeout. The
	// timeout doubles each time, within these bounds, in case a large table is the cause.
	minWatchTimeout = 2 * time.Second
	maxWatchTimeout = 2 * time.Minute
	// startupWait is how long a node that has a saved policy waits for a newer one before it starts
	// to serve.
	startupWait = 2 * time.Second
	// The backoff between failed watches doubles within these bounds.
	minBackoff = 100 * time.Millisecond
	maxBackoff = 2 * time.Second
)

// Options configure a Follower.
type Options struct {
	// Control is the control plane to follow.
	Control fleet.Control
	// Name and Region identify the node in reports.
	Name, Region string
	// DataDir is the folder for the saved policy and undelivered reports. If it is empty, nothing
	// is kept on disk.
	DataDir string
	// StaleAfter is how long the node may be out of contact with the control plane before it
	// reports its policy as stale.
	StaleAfter time.Duration
	Logger     *slog.Logger
	// HasFile is true if the node has its own policy file, which is given to Pin. The control plane
	// then supplies only exemptions and lookup tables.
	HasFile bool
	// OnVersion, if set, is called with each version that becomes the enforced one. It runs under
	// the follower's lock.
	OnVersion func(engine.Version)
	// OnForces, if set, is called with all the states that operators have forced, whenever they may
	// have changed. It runs under the follower's lock.
	OnForces func([]fleet.Force)
	// Describe, if set, adds the state of the node's other parts, such as its gateway, to a report.
	Describe func(*fleet.Detail)
}

// Follower keeps a node's policy in step with the control plane, and reports the node's activity.
//
// Call New, Attach, WaitForPolicy and Start, in that order, and at shutdown Stop and then Close.
// The other methods are safe for concurrent use once Attach has returned.
type Follower struct {
	Options
	// Events logs every event, and keeps those for the audit log until they are delivered.
	Events *event.Sink
	// Saves tracks the follower's failures to write to the data dir. The node's other writers
	// should use it too, so that reports include their failures.
	Saves *event.Saves
	// Activity counts decisions for reports. The caller must make it the engine's observer.
	Activity *stats.Recorder
	policy   *reload.Policy
	instance string
	outbox   *outbox
	spool    *spool
	ledger   *ledger
	// reporting allows one report at a time. It is a channel so that a context can end the wait.
	reporting chan struct{}
	health    event.Health
	// reportNow wakes reportLoop, and upkeepNow wakes upkeepLoop.
	reportNow, upkeepNow chan struct{}

	// Only watchOnce uses these three fields, so they need no lock. watchTimeout is the extended
	// timeout after slow watches, or 0. refused and failing tell whether the last watch was
	// unauthorized, and whether it failed at all.
	watchTimeout     time.Duration
	refused, failing bool
	// resetsDone records, by ID, the counter resets that need no more work. Only upkeepLoop uses
	// it.
	resetsDone map[string]bool

	createdAt time.Time
	// status is readable without mu, so that Status never waits while a large table is loaded.
	status atomic.Pointer[statusSnapshot]

	// mu guards the fields from here to applied. After changing any, release it with f.unlock,
	// which publishes the new status.
	mu     sync.Mutex
	cursor fleet.Cursor

	// wanted is the last release that the control plane sent. The release in force is
	// saved.Release, which differs if the node cannot run all of wanted.
	wanted fleet.Release
	saved  savedState
	pinned *pinnedFile

	// gateway is nil if the node has no gateway. reads lists the attributes that the gateway needs.
	gateway *fleet.GatewayNames
	reads   []string
	// hasPlan is true once a version is in force.
	hasPlan bool
	// ignoring is true while the control plane is not being followed because it has lost its data.
	ignoring bool
	// saveError is the reason that the copy on disk is out of date, or nil.
	saveError       error
	lastSaveAttempt time.Time
	// appendRoom is how many more bytes of changes may be appended to the copy on disk before it is
	// rewritten.
	appendRoom  int
	refusal     string
	lastContact time.Time
	stale       bool
	exemptions  exemptionCounter
	// applied is closed and replaced each time that a response to a watch has been handled.
	applied chan struct{}

	started bool
	stop    context.CancelFunc
	running sync.WaitGroup
}

// New returns a Follower whose Events and Activity are ready to use. It does not contact the
// control plane. Call Close when done.
func New(options Options) *Follower {
	options.StaleAfter = cmp.Or(options.StaleAfter, DefaultStaleAfter)
	f := &Follower{
		Options:     options,
		instance:    rand.Text(),
		cursor:      fleet.Cursor{NeedsRelease: true, HasFile: options.HasFile},
		lastContact: time.Now(),
		createdAt:   time.Now(),
		reportNow:   make(chan struct{}, 1),
		upkeepNow:   make(chan struct{}, 1),
		applied:     make(chan struct{}),
		stop:        func() {},
	}
	f.Saves = &event.Saves{}
	f.outbox = newOutbox(f.Saves.Failure(event.SaveFailed))
	f.spool = openSpool(options.DataDir, f.outbox, options.Logger)
	f.ledger = openLedger(options.DataDir, f.instance, f.outbox, options.Logger)
	f.reporting = make(chan struct{}, 1)
	f.Activity = stats.New(stats.Options{
		Node:    options.Name,
		Region:  options.Region,
		History: true,
		DataDir: options.DataDir,
	})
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

// wake signals a loop to run now. It never blocks.
func wake(loop chan struct{}) {
	select {
	case loop <- struct{}{}:
	default:
	}
}

// Attach gives the follower the policy to keep up to date. If the data dir has a saved version,
// Attach puts that version in force.
func (f *Follower) Attach(policy *reload.Policy) {
	f.mu.Lock()
	defer f.unlock()
	f.policy = policy
	if f.load() {
		f.cursor.Epoch = f.saved.Epoch
		f.cursor.Revision = f.saved.Revision
		f.wanted = f.saved.Release
		f.adopt()
	}
}

// HasVersion reports whether a policy version is in force.
func (f *Follower) HasVersion() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.hasPlan
}

// ErrNoVersion means that the control plane did not respond, and the node has no saved policy.
var ErrNoVersion = errors.New("the control plane has not answered, and there is no policy from an earlier run")

// Start begins watching and reporting in the background, until Stop is called.
func (f *Follower) Start() {
	f.started = true
	f.outbox.open()
	var ctx context.Context
	ctx, f.stop = context.WithCancel(context.Background())
	f.running.Go(func() { f.watchLoop(ctx) })
	f.running.Go(func() { f.upkeepLoop(ctx) })
	f.running.Go(func() { f.reportLoop(ctx) })
}

// Stop ends the background loops and waits for them. Call it before closing the engine.
func (f *Follower) Stop() {
	f.stop()
	f.running.Wait()
	if f.policy != nil {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.exemptions.emit(f.Events, f.policy.Engine.Plan(), true)
	}
}

// Close spends up to a second sending the final reports. Call it after closing the engine, so that
// the reports include the engine's last events. A follower that was never started sends nothing, so
// a failed start leaves no trace on the control plane.
func (f *Follower) Close() {
	f.Events.Close()
	f.Activity.Close()
	defer f.ledger.log.syncing.Wait()
	defer f.outbox.retry()
	if f.started {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		// A report carries only one fleet.Slice of activity. Send the backlog first, so that the
		// final report has room for the most recent activity.
		for f.Activity.Delivered(nil) {
			if f.report(ctx, routine) != nil {
				break
			}
		}
		_ = f.report(ctx, leaving) // Undelivered events and usage stay on disk for the next start.
	}
}
