// Package client calls Weir nodes over HTTP.
package client

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/authtoken"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
)

// DefaultTimeout bounds a call to one node, besides any wait that it asks for.
const DefaultTimeout = time.Second

const (
	maxAnswerSize = 16 << 20
	idleConns     = 256
)

// ErrNoAnswer says that no node gave an answer. A charge may still have counted.
var ErrNoAnswer = errors.New("no node answered")

var errNotANode = fmt.Errorf("%w: what answered is not a Weir node", ErrNoAnswer)

// ErrUnauthorized says that the token is missing or wrong.
var ErrUnauthorized = errors.New("the node refused the call")

// Options configure a Client.
type Options struct {
	Nodes   []string
	Token   string
	TLS     *tls.Config
	Timeout time.Duration
}

// Client stays with one node until that fails. It is safe for concurrent use.
type Client struct {
	nodes     []string
	current   atomic.Int64
	token     string
	timeout   time.Duration
	transport *http.Transport
}

// New connects to nothing yet.
func New(o Options) (*Client, error) {
	if len(o.Nodes) == 0 {
		return nil, errors.New("no node is given")
	}
	if o.Timeout < 0 {
		return nil, errors.New("the timeout cannot be negative")
	}
	c := &Client{token: strings.TrimSpace(o.Token), timeout: cmp.Or(o.Timeout, DefaultTimeout)}
	if err := authtoken.Check(c.token); err != nil {
		return nil, err
	}
	for _, node := range o.Nodes {
		u, err := url.Parse(node)
		if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" {
			return nil, fmt.Errorf("node %q is not a URL like http://127.0.0.1:8080", node)
		}
		c.nodes = append(c.nodes, strings.TrimRight(node, "/"))
	}
	c.transport = &http.Transport{
		DialContext:         (&net.Dialer{Timeout: c.timeout / 2}).DialContext,
		TLSClientConfig:     o.TLS.Clone(),
		TLSHandshakeTimeout: c.timeout,
		MaxIdleConnsPerHost: idleConns,
		IdleConnTimeout:     time.Minute,
		DisableCompression:  true,
	}
	return c, nil
}

// Close drops the idle connections.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// Check asks for a decision. A denial is an answer, not an error.
func (c *Client) Check(ctx context.Context, r *engine.Request) (answer wire.Answer, err error) {
	body, err := wire.EncodeCheck(r)
	if err != nil {
		return answer, engine.InvalidError{Cause: err}
	}
	err = c.call(ctx, wire.CheckPath, body, r.Wait, &answer)
	if err == nil && answer.Reason == "" {
		err = errNotANode
	}
	return answer, err
}

// Rules fetches how the node's policy turns HTTP requests into attributes.
func (c *Client) Rules(ctx context.Context) (rules policy.Sources, err error) {
	err = c.call(ctx, wire.RulesPath, nil, 0, &rules)
	if err == nil && rules.Attributes == nil {
		err = errNotANode
	}
	return rules, err
}

// Status is what a node says of itself.
func (c *Client) Status(ctx context.Context) (status fleet.NodeStatus, err error) {
	err = c.call(ctx, wire.StatusPath, nil, 0, &status)
	if err == nil && status.Nodes == 0 {
		err = errNotANode
	}
	return status, err
}

// Settle is Engine.Settle on a node.
func (c *Client) Settle(ctx context.Context, ticket string, usage engine.Usage) (repeated bool, err error) {
	var answer wire.Finished
	err = c.redeem(ctx, wire.FinishPath, ticket, usage, &answer)
	return answer.Repeated, err
}

// Renew is Engine.Renew on a node.
func (c *Client) Renew(ctx context.Context, ticket string) (time.Duration, error) {
	var answer wire.Renewed
	err := c.redeem(ctx, wire.RenewPath, ticket, engine.Usage{}, &answer)
	return answer.Hold.Duration(), err
}

func (c *Client) redeem(ctx context.Context, path, ticket string, usage engine.Usage, answer any) error {
	body, err := wire.EncodeTicket(ticket, usage)
	if err != nil {
		return engine.InvalidError{Cause: err}
	}
	return c.call(ctx, path, body, 0, answer)
}

// call tries each node once. A check goes to another node only if it cannot
// have reached the first, since it would otherwise be charged twice.
func (c *Client) call(ctx context.Context, path string, body []byte, wait time.Duration, answer any) (err error) {
	if err := ctx.Err(); err != nil {
		return err
	}
	first := c.current.Load()
	for n := first; n < first+int64(len(c.nodes)); n++ {
		var reached bool
		reached, err = c.send(ctx, c.nodes[n%int64(len(c.nodes))]+path, body, wait, answer)
		if !errors.Is(err, ErrNoAnswer) {
			break
		}
		if !errors.Is(ctx.Err(), context.Canceled) {
			c.current.CompareAndSwap(n, n+1)
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if reached && path == wire.CheckPath ||
			errors.Is(err, context.DeadlineExceeded) && c.patience(ctx, wait) < c.timeout {
			break
		}
	}
	return err
}

// patience ends a little before the caller's deadline, so that a node that
// hangs gives ErrNoAnswer while the caller can still act on it.
func (c *Client) patience(ctx context.Context, wait time.Duration) time.Duration {
	deadline, ok := ctx.Deadline()
	if left := time.Until(deadline); ok {
		return min(c.timeout+wait, left-min(left/20, 25*time.Millisecond))
	}
	return c.timeout + wait
}

func (c *Client) send(
	ctx context.Context,
	address string,
	body []byte,
	wait time.Duration,
	answer any,
) (reached bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, c.patience(ctx, wait))
	defer cancel()
	var connected atomic.Bool
	ctx = httptrace.WithClientTrace(
		ctx,
		&httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }},
	)
	method := http.MethodPost
	if body == nil {
		method = http.MethodGet
	}
	request, err := http.NewRequestWithContext(ctx, method, address, bytes.NewReader(body))
	if err != nil {
		return false, err
	}
	request.Header.Set("Content-Type", "application/json")
	if c.token != "" {
		request.Header.Set(authtoken.Header, c.token)
	}
	// The transport follows no redirect, so the token goes nowhere else.
	response, err := c.transport.RoundTrip(request)
	if err == nil {
		defer response.Body.Close()
		body, err = io.ReadAll(io.LimitReader(response.Body, maxAnswerSize))
	}
	if err != nil {
		return connected.Load(), fmt.Errorf("%w: %s: %w", ErrNoAnswer, request.URL.Host, err)
	}
	return true, readAnswer(response, body, answer)
}

func readAnswer(response *http.Response, body []byte, answer any) error {
	var problem httperr.Problem
	isProblem := response.Header.Get("Content-Type") == httperr.ContentType && json.Unmarshal(body, &problem) == nil
	switch status := response.StatusCode; {
	case isProblem && (status == http.StatusRequestEntityTooLarge || status == http.StatusUnsupportedMediaType):
		return engine.InvalidError{Cause: httperr.New(status, problem.Detail)}
	case isProblem && status == http.StatusBadRequest:
		return engine.InvalidError{Cause: errors.New(problem.Detail)}
	case isProblem && status == http.StatusGone:
		return engine.ErrTicketGone
	case isProblem && status == http.StatusServiceUnavailable:
		return fmt.Errorf("%w: %s", ErrNoAnswer, problem.Detail)
	case isProblem && status == http.StatusUnauthorized:
		return fmt.Errorf("%w: %s", ErrUnauthorized, problem.Detail)
	case isProblem:
		return fmt.Errorf("the node refused the call (%s): %s", response.Status, problem.Detail)
	case !slices.Contains([]int{http.StatusOK, http.StatusUnauthorized, http.StatusTooManyRequests, http.StatusServiceUnavailable}, status),
		json.Unmarshal(body, answer) != nil:
		return fmt.Errorf("%w: got %s, %.100q", ErrNoAnswer, response.Status, body)
	}
	if decision, ok := answer.(*wire.Answer); ok {
		decision.Header = response.Header
	}
	return nil
}
