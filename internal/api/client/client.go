// Package client calls Weir nodes over HTTP, and fails over between them. client.go covers the
// decision API. admin.go covers the admin API, including a node's calls to its control plane.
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
	"strings"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/authtoken"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

// DefaultTimeout bounds a call to one node, not counting any wait that the request asks for.
const DefaultTimeout = time.Second

const (
	maxResponseSize = 16 << 20
	idleConns       = 256
)

// ErrNoResponse means that no node gave a usable response. The request may still have been charged.
var ErrNoResponse = errors.New("no node answered")

var errNotANode = fmt.Errorf("%w: what answered is not a Weir node", ErrNoResponse)

// Options configure a Client.
type Options struct {
	// Nodes lists the base URLs of the nodes, in the order in which they are tried.
	Nodes []string
	// Token authenticates the client. It may be empty.
	Token string
	// TLS is used for https URLs. Nil means Go's defaults.
	TLS *tls.Config
	// Timeout bounds a call to one node. Zero means DefaultTimeout.
	Timeout time.Duration
}

// Client sends every call to one node until that node fails, and then moves on to the next. Its
// calls block until the response arrives or times out. It is safe for concurrent use.
type Client struct {
	nodes []string
	// current, modulo the number of nodes, is the index of the node in use.
	current   atomic.Int64
	token     string
	timeout   time.Duration
	transport *http.Transport
}

// New validates the options and returns a Client. It does not connect until the first call.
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

// Close closes the idle connections. It does not interrupt calls in flight.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// Check asks a node to decide the request. A denial is a normal result, not an error. An invalid
// request gives a decision.InvalidError.
func (c *Client) Check(ctx context.Context, r *decision.Request) (result wire.CheckResponse, err error) {
	body, err := wire.EncodeCheck(r)
	if err != nil {
		return result, decision.InvalidError{Cause: err}
	}
	err = c.call(ctx, wire.CheckPath, body, r.Wait, &result)
	if err == nil && result.Reason == "" {
		err = errNotANode
	}
	return result, err
}

// Rules fetches the rules by which the node's policy extracts attributes from HTTP requests.
func (c *Client) Rules(ctx context.Context) (rules policy.Sources, err error) {
	err = c.call(ctx, wire.RulesPath, nil, 0, &rules)
	if err == nil && rules.Attributes == nil {
		err = errNotANode
	}
	return rules, err
}

// Status fetches the status of the node in use.
func (c *Client) Status(ctx context.Context) (status fleet.NodeStatus, err error) {
	err = c.call(ctx, wire.StatusPath, nil, 0, &status)
	if err == nil && status.Nodes == 0 {
		err = errNotANode
	}
	return status, err
}

// Settle finishes a ticket with the request's actual usage. repeated is true if an earlier call had
// already finished the ticket. It returns decision.ErrTicketGone if the ticket is no longer valid.
func (c *Client) Settle(ctx context.Context, ticket string, usage decision.Usage) (repeated bool, err error) {
	var result wire.FinishResponse
	err = c.sendTicket(ctx, wire.FinishPath, ticket, usage, &result)
	return result.Repeated, err
}

// Renew extends a ticket, and returns how long the ticket is now held. It returns
// decision.ErrTicketGone if the ticket is no longer valid.
func (c *Client) Renew(ctx context.Context, ticket string) (time.Duration, error) {
	var result wire.RenewResponse
	err := c.sendTicket(ctx, wire.RenewPath, ticket, decision.Usage{}, &result)
	return result.Hold.Duration(), err
}

func (c *Client) sendTicket(ctx context.Context, path, ticket string, usage decision.Usage, result any) error {
	body, err := wire.EncodeTicket(ticket, usage)
	if err != nil {
		return decision.InvalidError{Cause: err}
	}
	return c.call(ctx, path, body, 0, result)
}

// call tries each node at most once, until one responds. A check is retried on another node only if
// it cannot have reached the first, since it could otherwise be charged twice.
func (c *Client) call(ctx context.Context, path string, body []byte, wait time.Duration, result any) (err error) {
	if err := ctx.Err(); err != nil {
		return err
	}
	first := c.current.Load()
	for n := first; n < first+int64(len(c.nodes)); n++ {
		var reached bool
		reached, err = c.send(ctx, c.nodes[n%int64(len(c.nodes))]+path, body, wait, result)
		if !errors.Is(err, ErrNoResponse) {
			break
		}
		if !errors.Is(ctx.Err(), context.Canceled) {
			c.current.CompareAndSwap(n, n+1)
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if reached && path == wire.CheckPath {
			break // The check may have been charged.
		}
		if errors.Is(err, context.DeadlineExceeded) && c.attemptTimeout(ctx, wait) < c.timeout {
			break // The caller's deadline leaves too little time for another node.
		}
	}
	return err
}

// attemptTimeout returns the timeout for one attempt. It ends slightly before the caller's
// deadline, so that a hung node gives ErrNoResponse while the caller still has time to act.
func (c *Client) attemptTimeout(ctx context.Context, wait time.Duration) time.Duration {
	deadline, ok := ctx.Deadline()
	if !ok {
		return c.timeout + wait
	}
	left := time.Until(deadline)
	margin := min(left/20, 25*time.Millisecond)
	return min(c.timeout+wait, left-margin)
}

// send makes one attempt: a POST, or a GET if body is nil. reached reports whether a connection was
// made, in which case the node may have acted on the request.
func (c *Client) send(
	ctx context.Context,
	address string,
	body []byte,
	wait time.Duration,
	result any,
) (reached bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, c.attemptTimeout(ctx, wait))
	defer cancel()
	var connected atomic.Bool
	trace := &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }}
	ctx = httptrace.WithClientTrace(ctx, trace)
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
		body, err = io.ReadAll(io.LimitReader(response.Body, maxResponseSize))
	}
	if err != nil {
		return connected.Load(), fmt.Errorf("%w: %s: %w", ErrNoResponse, request.URL.Host, err)
	}
	return true, decodeResponse(response, body, result)
}

// decodeResponse decodes a successful response into result, or turns a failed one into an error.
func decodeResponse(response *http.Response, body []byte, result any) error {
	var problem httperr.Problem
	isProblem := response.Header.Get("Content-Type") == httperr.ContentType && json.Unmarshal(body, &problem) == nil
	status := response.StatusCode
	switch {
	case isProblem && (status == http.StatusRequestEntityTooLarge || status == http.StatusUnsupportedMediaType):
		return decision.InvalidError{Cause: httperr.New(status, problem.Detail)}
	case isProblem && status == http.StatusBadRequest:
		return decision.InvalidError{Cause: errors.New(problem.Detail)}
	case isProblem && status == http.StatusGone:
		return decision.ErrTicketGone
	case isProblem && status == http.StatusServiceUnavailable:
		return fmt.Errorf("%w: %s", ErrNoResponse, problem.Detail)
	case isProblem && status == http.StatusUnauthorized:
		return fmt.Errorf("the node refused the call: %w", httperr.New(status, problem.Detail))
	case isProblem:
		return fmt.Errorf("the node refused the call (%s): %s", response.Status, problem.Detail)
	case !isResultStatus(status), json.Unmarshal(body, result) != nil:
		return fmt.Errorf("%w: got %s, %.100q", ErrNoResponse, response.Status, body)
	}
	if decision, ok := result.(*wire.CheckResponse); ok {
		decision.Header = response.Header
	}
	return nil
}

// isResultStatus reports whether a node sends a result, such as a decision, with this HTTP status.
func isResultStatus(status int) bool {
	switch status {
	case http.StatusOK, http.StatusUnauthorized, http.StatusTooManyRequests, http.StatusServiceUnavailable:
		return true
	}
	return false
}
