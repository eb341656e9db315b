package region

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/base/authtoken"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/store"
)

// maxCalls is the most calls in flight to one region.
const maxCalls = 1024

// peer is the client for one other region. It sends every call to the same node of that region
// until a call fails, and then moves to the next. It is safe for concurrent use.
type peer struct {
	name, from, token string
	urls              []string
	// current picks the node in use, modulo the number of urls.
	current   atomic.Int64
	timeout   time.Duration
	transport *http.Transport
	calls     atomic.Int64
	// down has the error of the last background call, or nil if that succeeded. While it is set,
	// steps for the region fail at once instead of waiting for a timeout.
	down   atomic.Pointer[error]
	health event.Health
}

func isNodeURL(text string) bool {
	u, err := url.Parse(text)
	return err == nil && (u.Scheme == "http" || u.Scheme == "https") && u.Host != "" && u.User == nil
}

func newPeer(name string, o Options, events *event.Sink) *peer {
	return &peer{
		name:    name,
		from:    o.Name,
		token:   o.Token,
		urls:    o.Peers[name],
		timeout: o.Timeout,
		health:  event.Health{Events: events, Failing: event.RegionFailing, Recovered: event.RegionRecovered},
		transport: &http.Transport{
			DialContext:         (&net.Dialer{Timeout: 4 * o.Timeout}).DialContext,
			TLSClientConfig:     o.TLS.Clone(),
			TLSHandshakeTimeout: 4 * o.Timeout,
			MaxConnsPerHost:     maxCalls,
			MaxIdleConnsPerHost: maxCalls,
			IdleConnTimeout:     time.Minute,
			DisableCompression:  true,
		},
	}
}

// downError returns why the region is considered down, or nil if it is not.
func (p *peer) downError() error {
	if err := p.down.Load(); err != nil {
		return *err
	}
	return nil
}

// callInBackground tries the region's nodes in turn, and marks the region as down if none responds.
// It is for messages about loans, which are safe to send twice.
func (p *peer) callInBackground(ctx context.Context, m peerRequest) (result peerResponse, err error) {
	for range p.urls {
		result, err = p.call(ctx, m)
		if err == nil || ctx.Err() != nil || errors.Is(err, store.ErrOverloaded) {
			break
		}
	}
	switch {
	case err == nil:
		p.down.Store(nil)
	case ctx.Err() != nil || errors.Is(err, store.ErrOverloaded):
		return result, err
	default:
		p.down.Store(new(store.NotApplied(err)))
	}
	p.health.Note(err)
	return result, err
}

// call sends one request to the current node, and moves on to the next node for later calls if it
// fails. The error is marked with store.NotApplied if the request was certainly not sent.
func (p *peer) call(ctx context.Context, m peerRequest) (result peerResponse, err error) {
	defer p.calls.Add(-1)
	if p.calls.Add(1) > maxCalls {
		return result, store.NotApplied(store.ErrOverloaded)
	}
	n := p.current.Load()
	m.From = p.from
	m.To = p.name
	result, err = p.post(ctx, p.urls[n%int64(len(p.urls))], m)
	if err == nil {
		return result, nil
	}
	if ctx.Err() == nil {
		p.current.CompareAndSwap(n, n+1)
	}
	err = fmt.Errorf("region %s: %w", p.name, err)
	if failure, ok := errors.AsType[*net.OpError](err); ok && failure.Op == "dial" {
		err = store.NotApplied(err)
	}
	return result, err
}

// post makes the HTTP call to one node, and checks that the response matches the request.
func (p *peer) post(ctx context.Context, node string, m peerRequest) (result peerResponse, err error) {
	ctx, cancel := context.WithTimeout(ctx, p.timeout)
	defer cancel()
	body, _ := json.Marshal(m) // A message always encodes.
	target := strings.TrimRight(node, "/") + Path
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, target, bytes.NewReader(body))
	if err != nil {
		return result, err
	}
	request.Header.Set(authtoken.Header, p.token)
	// The transport follows no redirect, so the token goes nowhere else.
	response, err := p.transport.RoundTrip(request)
	if err != nil {
		return result, err
	}
	defer response.Body.Close()
	body, err = io.ReadAll(io.LimitReader(response.Body, maxMessageSize))
	if err != nil {
		return result, err
	}
	isDecoded := response.StatusCode == http.StatusOK && json.Unmarshal(body, &result) == nil
	if !isDecoded || len(result.Steps) != len(m.Steps) || len(result.Offers) != len(m.Asks) {
		return result, fmt.Errorf("got %s, %.200q", response.Status, bytes.TrimSpace(body))
	}
	return result, nil
}

// Peers returns the last known state of each other region: nil if it responds, and otherwise the
// error. It does no I/O.
func (s *Store) Peers() map[string]error {
	peers := map[string]error{}
	for _, p := range s.peers {
		peers[p.name] = p.downError()
	}
	return peers
}
