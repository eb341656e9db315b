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
	"github.com/weirhq/weir/internal/limit/decision"
)

// Remote configures [Connect]. Nodes and OnFailure are required.
type Remote struct {
	// Nodes lists the URLs of Weir nodes, such as http://127.0.0.1:8080. The limiter uses one node
	// until it fails and then moves to another, so all of them must share a store.
	Nodes []string
	// OnFailure chooses whether requests are admitted or denied when no node responds. It has no
	// default.
	OnFailure FailureMode
	// Token is the API token that the nodes require, if they require one.
	Token string
	// TLS configures connections to https:// nodes. It may be nil.
	TLS *tls.Config
	// Timeout is the longest that a call to one node may take, not counting the time for which
	// [Limiter.Wait] asks the node to hold the request. The default is 1 s.
	Timeout time.Duration
	// Logger receives a record when the nodes stop responding and when they recover. The default is
	// [slog.Default].
	Logger *slog.Logger
}

// FailureMode says what a limiter made by [Connect] does with a request when no node responds. In
// either mode the decision is Degraded, and no error is returned.
type FailureMode int

const (
	// FailOpen admits the request.
	FailOpen FailureMode = iota + 1
	// FailClosed denies the request with [ReasonStoreUnavailable] and a RetryAfter of one second.
	FailClosed
)

// remote is the state of a limiter made by Connect.
type remote struct {
	client    *client.Client
	onFailure FailureMode
	health    event.Health
	rules     nodeRules
	// closed is closed by Limiter.Close, which ends the pauses in decideRemotely.
	closed chan struct{}
}

// Connect returns a limiter that sends each request to a running Weir node. It does no network I/O,
// so it succeeds even if no node is up yet. It returns an error only if config is invalid.
//
// Call [Limiter.Close] when the limiter is no longer needed.
func Connect(config Remote) (*Limiter, error) {
	if config.OnFailure != FailOpen && config.OnFailure != FailClosed {
		return nil, errors.New(
			"weir: set OnFailure to FailOpen or FailClosed, to say what happens when no node answers",
		)
	}
	c, err := client.New(client.Options{
		Nodes:   config.Nodes,
		Token:   config.Token,
		TLS:     config.TLS,
		Timeout: config.Timeout,
	})
	if err != nil {
		return nil, fmt.Errorf("weir: %w", err)
	}
	events := newSink(config.Logger)
	r := &remote{
		client:    c,
		onFailure: config.OnFailure,
		closed:    make(chan struct{}),
		health:    event.Health{Events: events, Failing: event.NodesFailing, Recovered: event.NodesRecovered},
	}
	closeAll := func() error {
		close(r.closed)
		c.Close()
		events.Close()
		return nil
	}
	return &Limiter{remote: r, tickets: c, close: sync.OnceValue(closeAll)}, nil
}

// decideRemotely has a node decide r, and waits up to r.Wait for the request's turn. A node holds a
// call for at most wire.MaxWait, so a longer wait is made of several calls with pauses between
// them.
func (l *Limiter) decideRemotely(ctx context.Context, r *decision.Request) (Decision, error) {
	// The node must respond a little before the deadline. Otherwise it charges for a request whose
	// caller has already given up.
	deadline := time.Now().Add(r.Wait - min(r.Wait/10, 50*time.Millisecond))
	waits := r.Wait > 0 && !r.Peek
	for {
		left := max(time.Until(deadline), 0)
		r.Wait = min(left, wire.MaxWait)
		d, err := l.callNode(ctx, r)
		pause := d.Delay
		if d.Reason == ReasonLimitExceeded {
			// The request's turn is further off than a node will wait, or the node is shutting down.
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

// failureDecision returns the decision that the failure mode gives when no node responds.
func (r *remote) failureDecision() Decision {
	if r.onFailure == FailOpen {
		return Decision{Allowed: true, Degraded: true, Reason: ReasonOK}
	}
	return Decision{Degraded: true, Reason: ReasonStoreUnavailable, RetryAfter: time.Second}
}

// withoutNodeStatus keeps only the text of an error by which a node refused the limiter's token.
// WriteError would otherwise send the node's 401 to an end user, whose credentials are not at fault.
func withoutNodeStatus(err error) error {
	if client.IsUnauthorized(err) {
		return errors.New(err.Error())
	}
	return err
}

// callNode sends r to a node once, and converts the response to a Decision. If no node responds, it
// returns the failure mode's decision and no error.
func (l *Limiter) callNode(ctx context.Context, r *decision.Request) (Decision, error) {
	response, err := l.remote.client.Check(ctx, r)
	if err != nil && !errors.Is(err, client.ErrNoResponse) {
		return Decision{}, withoutNodeStatus(err)
	}
	l.remote.health.Note(err)
	if err != nil {
		return l.remote.failureDecision(), nil
	}
	d := Decision{
		Allowed:       response.Allowed,
		Degraded:      response.Degraded,
		Reason:        Reason(response.Reason),
		Limit:         response.Limit,
		PolicyVersion: response.PolicyVersion,
		ResetAfter:    response.ResetAfter.Duration(),
		RetryAfter:    response.RetryAfter.Duration(),
		Delay:         response.Delay.Duration(),
	}
	if response.Remaining != nil {
		d.Remaining = response.Remaining.Float()
	}
	if r.LoosePath {
		d.http = &httpResponse{header: response.Header}
		maps.DeleteFunc(response.Header, func(name string, _ []string) bool { return !wire.IsDecisionHeader(name) })
	}
	for _, result := range response.Limits {
		if !result.Shadow && !result.Allowed && d.http != nil {
			d.http.violated = append(d.http.violated, result.Name)
		}
		if result.Shadow && !result.Allowed && d.ShadowLimit == "" {
			d.ShadowLimit = result.Name
		}
	}
	if response.Ticket != "" {
		d.ticket = &ticket{
			service:      l.tickets,
			text:         response.Ticket,
			hold:         response.Hold.Duration(),
			holdsPermits: response.HoldsPermits,
		}
	}
	return d, nil
}
