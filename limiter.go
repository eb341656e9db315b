package weir

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/agent/follow"
	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/nodefile"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/region"
	"github.com/weirhq/weir/internal/limit/reload"
	"github.com/weirhq/weir/internal/limit/store/open"
)

// Config configures a limiter that decides in this process. It needs a Policy or a Control.
type Config struct {
	Policy *Policy
	// Control is a control plane whose versions take the place of Policy.
	Control *Control
	// Store is "memory" (the default), or a redis://, redis+sentinel:// or
	// redis+cluster:// URL, with rediss for TLS. Limiters and nodes on one Redis
	// and Namespace share the counters of limits that have the same name.
	Store string
	// Namespace keeps applications apart on one Redis. The default is "weir".
	Namespace string
	// StoreTimeout is the longest wait for Redis. The default is 100 ms.
	StoreTimeout time.Duration
	// Nodes is how many limiters and nodes share the store, each of which gets that
	// part of a limit while it is down. By default the store counts them.
	Nodes int
	// RecoveryRamp is how long admissions take to rise to the full rate after an
	// outage. The default is 10 s, and a negative one is none.
	RecoveryRamp time.Duration
	// Region is needed for a policy whose limits have regions.
	Region Region
	// MaxKeys caps the counters and tickets in memory. The default is 2,000,000.
	MaxKeys int
	// DataDir, if given, keeps across restarts the counters in memory, or on Redis the copy of the
	// budgets and what an outage needs. It also keeps a control plane's last good version. Each
	// limiter needs one of its own.
	DataDir string
	// Headers chooses those of [Decision.SetHeaders]: "ietf" (the default), "x-ratelimit" or "both".
	Headers string
	// Logger hears when the store fails and recovers. The default is slog's.
	Logger *slog.Logger
}

// Limiter decides requests. It is safe for concurrent use.
type Limiter struct {
	// One of engine and remote is set. An interface would move every Request to the heap.
	engine   *engine.Engine
	remote   *remote
	policy   *reload.Policy
	follower *follow.Follower
	dialect  wire.Dialect
	tickets  redeemer
	close    func() error
}

// New returns a limiter that decides in this process, even while Redis is down. Close it when done.
func New(config Config) (*Limiter, error) {
	first := policy.Empty()
	if err := config.Policy.check(); err == nil {
		first = config.Policy.compiled
	} else if config.Control == nil || config.Policy != nil {
		return nil, err
	}
	dialect := cmp.Or(wire.Dialect(config.Headers), wire.IETF)
	if dialect != wire.IETF && dialect != wire.XRateLimit && dialect != wire.Both {
		return nil, errors.New(`weir: Headers must be "ietf", "x-ratelimit" or "both"`)
	}
	fleet := engine.Fleet{
		Nodes:   config.Nodes,
		Ramp:    max(cmp.Or(config.RecoveryRamp, engine.DefaultRamp), 0),
		MaxKeys: config.MaxKeys,
		Region:  region.Options(config.Region),
	}
	if config.Nodes < 0 {
		return nil, errors.New("weir: Nodes cannot be negative")
	}
	if err := fleet.Region.Check(); err != nil {
		return nil, fmt.Errorf("weir: %w", err)
	}
	unlock, err := nodefile.Dir(config.DataDir).Lock()
	if err != nil {
		return nil, fmt.Errorf("weir: %w", err)
	}
	follower, events, endEvents, err := config.startEvents()
	if err != nil {
		return nil, errors.Join(err, unlock())
	}
	saves := &event.Saves{Events: events}
	if follower != nil {
		saves = follower.Saves
	}
	onSaveError := saves.Failure(event.SnapshotFailed)
	counters, err := open.Store(open.Options{
		Address:     config.Store,
		Namespace:   config.Namespace,
		Timeout:     config.StoreTimeout,
		MaxKeys:     config.MaxKeys,
		DataDir:     config.DataDir,
		OnSaveError: onSaveError,
		OnWarning:   events.Warning(event.StoreWarning),
	})
	if err != nil {
		endEvents()
		return nil, errors.Join(fmt.Errorf("weir: %w", err), unlock())
	}
	options := engine.Options{
		Store:       counters,
		Policy:      first,
		Events:      events,
		Fleet:       fleet,
		HotKeys:     true,
		DataDir:     config.DataDir,
		OnSaveError: onSaveError,
	}
	if follower != nil {
		options.Observer = follower.Activity
	}
	current, err := reload.Start(options)
	l := &Limiter{
		engine:   current.Engine,
		policy:   current,
		follower: follower,
		dialect:  dialect,
		tickets:  current.Engine,
		close: sync.OnceValue(func() error {
			if follower != nil {
				follower.Stop()
			}
			current.Close()
			err := counters.Close()
			endEvents()
			return errors.Join(err, unlock())
		}),
	}
	if err == nil && follower != nil {
		err = l.follow(&config)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("weir: %w", err), l.Close())
	}
	return l, nil
}

// startEvents gives a follower too if there is a control plane, since events then go there.
func (c *Config) startEvents() (follower *follow.Follower, events *event.Sink, end func(), err error) {
	if c.Control == nil {
		events = newSink(c.Logger)
		return nil, events, events.Close, nil
	}
	follower, disconnect, err := c.newFollower()
	if err != nil {
		return nil, nil, nil, err
	}
	return follower, follower.Events, func() {
		follower.Close()
		disconnect()
	}, nil
}

func ownLogger(logger *slog.Logger) *slog.Logger {
	return cmp.Or(logger, slog.Default()).With("component", "weir")
}

func newSink(logger *slog.Logger) *event.Sink { return event.NewSink(event.Log(ownLogger(logger))) }

// Allow decides a request now, and charges it if it is admitted. The caller must
// wait out the decision's Delay, which only a leaky bucket gives.
func (l *Limiter) Allow(ctx context.Context, request Request) (Decision, error) {
	if l.engine != nil && request.isPlain() {
		if a, ok := l.engine.Shortcut(request.Attrs); ok {
			return Decision{
				Allowed:       true,
				Reason:        ReasonOK,
				Limit:         a.Limit,
				Remaining:     float64(a.Remaining),
				ResetAfter:    a.ResetAfter,
				PolicyVersion: a.Version,
			}, nil
		}
	}
	return l.decide(ctx, &request, 0)
}

// Wait blocks until the request's turn, and includes any Delay. It returns a
// denial as soon as it is plain that the turn will not come before the context's
// deadline. A turn that is still to come after that keeps its Delay.
func (l *Limiter) Wait(ctx context.Context, request Request) (Decision, error) {
	if err := ctx.Err(); err != nil {
		return Decision{}, err
	}
	wait := time.Duration(math.MaxInt64 / 2)
	if deadline, ok := ctx.Deadline(); ok {
		wait = min(wait, time.Until(deadline))
	}
	return l.decide(ctx, &request, wait)
}

func (l *Limiter) decide(ctx context.Context, request *Request, wait time.Duration) (d Decision, err error) {
	if l.remote != nil {
		if request.origin == withoutRules {
			return l.remote.failure(), nil
		}
		r := engine.Request{Wait: wait}
		request.copyTo(&r)
		d, err = l.askNode(ctx, &r)
		return d, wrap(ctx, err)
	}
	call := l.engine.NewCall()
	request.copyTo(&call.Request)
	call.Wait = wait
	err = l.engine.Decide(ctx, call)
	if err == nil {
		d.fill(&call.Decision, l)
		if call.LoosePath {
			d.http = newHTTPAnswer(&call.Decision, l.dialect)
		}
	} else {
		err = wrap(ctx, err)
	}
	l.engine.Recycle(call)
	return d, err
}

// wrap leaves a context's error as it is, since callers compare it.
func wrap(ctx context.Context, err error) error {
	if err == nil || errors.Is(err, ctx.Err()) {
		return err
	}
	return fmt.Errorf("weir: %w", err)
}

// SetPolicy swaps the policy of a limiter made by [New]. What was used of each
// limit stays used.
func (l *Limiter) SetPolicy(policy *Policy) error {
	if l.engine == nil {
		return errors.New("weir: a connected limiter follows its node's policy")
	}
	if l.follower != nil {
		return errors.New("weir: this limiter follows a control plane; change the policy there")
	}
	if err := policy.check(); err != nil {
		return err
	}
	return wrap(context.Background(), l.policy.Set(policy.compiled))
}

// Close frees what the limiter holds, and saves its counters if it has a DataDir.
// Do not use the limiter afterwards.
func (l *Limiter) Close() error { return l.close() }
