package weir

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/api/client"
	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/engine"
)

// Remote configures a limiter that asks nodes. Nodes and OnFailure are required.
type Remote struct {
	// Nodes are URLs such as http://127.0.0.1:8080. The limiter stays with one
	// until it fails, so all must share a store.
	Nodes     []string
	OnFailure FailureMode
	// Token is the nodes' API token.
	Token string
	TLS   *tls.Config
	// Timeout bounds a call to one node. The default is 1 s.
	Timeout time.Duration
	// Logger hears when nodes stop and start answering. The default is slog's.
	Logger *slog.Logger
}

// FailureMode says what happens to a request when no node answers. Either way
// the decision is Degraded.
type FailureMode int

const (
	// FailOpen admits it.
	FailOpen FailureMode = iota + 1
	// FailClosed denies it, with ReasonStoreUnavailable.
	FailClosed
)

type remote struct {
	client    *client.Client
	onFailure FailureMode
	health    event.Health
	rules     nodeRules
	closed    chan struct{}
}

// Connect returns a limiter that asks nodes. It succeeds even if none is up yet.
// Close it when done.
func Connect(config Remote) (*Limiter, error) {
	if config.OnFailure != FailOpen && config.OnFailure != FailClosed {
		return nil, errors.New(
			"weir: set OnFailure to FailOpen or FailClosed, to say what happens when no node answers",
		)
	}
	c, err := client.New(
		client.Options{Nodes: config.Nodes, Token: config.Token, TLS: config.TLS, Timeout: config.Timeout},
	)
	if err != nil {
		return nil, fmt.Errorf("weir: %w", err)
	}
	events := newSink(config.Logger)
	r := &remote{
		client: c, onFailure: config.OnFailure, closed: make(chan struct{}),
		health: event.Health{Events: events, Failing: event.NodesFailing, Recovered: event.NodesRecovered},
	}
	return &Limiter{remote: r, tickets: c, close: sync.OnceValue(func() error {
		close(r.closed)
		c.Close()
		events.Close()
		return nil
	})}, nil
}

// askNode makes a wait that is longer than a node allows out of several.
func (l *Limiter) askNode(ctx context.Context, r *engine.Request) (Decision, error) {
	// The node must answer a little before the deadline, or its charge is wasted.
	deadline := time.Now().Add(r.Wait - min(r.Wait/10, 50*time.Millisecond))
	for waits := r.Wait > 0 && !r.Peek; ; {
		left := max(time.Until(deadline), 0)
		r.Wait = min(left, wire.MaxWait)
		d, err := l.askOnce(ctx, r)
		pause := d.Delay
		if d.Reason == ReasonLimitExceeded {
			// The turn is further off than a node waits, or the node is shutting down.
			pause = max(d.RetryAfter-wire.MaxWait/2, min(d.RetryAfter, time.Second))
		}
		if err != nil || !waits || pause == 0 || max(d.Delay, d.RetryAfter) > time.Until(deadline) {
			return d, err
		}
		select {
		case <-time.After(pause):
		case <-l.remote.closed:
			return d, nil
		case <-ctx.Done():
			d.Release()
			return Decision{}, ctx.Err()
		}
		d.Delay = 0
		if d.Allowed {
			return d, nil
		}
	}
}

func (r *remote) failure() Decision {
	if r.onFailure == FailOpen {
		return Decision{Allowed: true, Degraded: true, Reason: ReasonOK}
	}
	return Decision{Degraded: true, Reason: ReasonStoreUnavailable, RetryAfter: time.Second}
}

func (l *Limiter) askOnce(ctx context.Context, r *engine.Request) (Decision, error) {
	answer, err := l.remote.client.Check(ctx, r)
	if err != nil && !errors.Is(err, client.ErrNoAnswer) {
		return Decision{}, err
	}
	l.remote.health.Note(err)
	if err != nil {
		return l.remote.failure(), nil
	}
	d := Decision{
		Allowed:       answer.Allowed,
		Degraded:      answer.Degraded,
		Reason:        Reason(answer.Reason),
		Limit:         answer.Limit,
		PolicyVersion: answer.PolicyVersion,
		ResetAfter:    answer.ResetAfter.Duration(),
		RetryAfter:    answer.RetryAfter.Duration(),
		Delay:         answer.Delay.Duration(),
	}
	if answer.Remaining != nil {
		d.Remaining = answer.Remaining.Float()
	}
	if r.LoosePath {
		d.http = &httpAnswer{header: answer.Header}
		maps.DeleteFunc(answer.Header, func(name string, _ []string) bool { return !wire.IsDecisionHeader(name) })
	}
	for _, result := range answer.Limits {
		if !result.Shadow && !result.Allowed && d.http != nil {
			d.http.violated = append(d.http.violated, result.Name)
		}
		if result.Shadow && !result.Allowed && d.ShadowLimit == "" {
			d.ShadowLimit = result.Name
		}
	}
	if answer.Ticket != "" {
		d.ticket = &ticket{
			at:      l.tickets,
			text:    answer.Ticket,
			hold:    answer.Hold.Duration(),
			permits: answer.HoldsPermits,
		}
	}
	return d, nil
}
