package weir

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/api/client"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/httpattrs"
)

const (
	// rulesTTL is how long the rules from a node are used before they are fetched again.
	rulesTTL = 5 * time.Second
	// rulesRetryInterval is how soon a failed fetch may be retried.
	rulesRetryInterval = 250 * time.Millisecond
)

// nodeRules caches a node's rules for reading attributes from HTTP requests. The last rules fetched
// stay in use while the nodes are down.
type nodeRules struct {
	mu      sync.Mutex
	current *httpattrs.Extractor
	// err is the result of the last fetch.
	err       error
	nextFetch time.Time
	// fetching is nil unless a fetch is in progress, and is closed when that fetch ends.
	fetching chan struct{}
}

// extractor returns the cached rules for attributes, and starts a background fetch if one is due.
// It blocks only if there are no rules yet. If there are none because no node responds, it returns
// nil and no error.
func (r *remote) extractor(ctx context.Context) (*httpattrs.Extractor, error) {
	rules := &r.rules
	rules.mu.Lock()
	defer rules.mu.Unlock()
	if rules.fetching == nil && time.Now().After(rules.nextFetch) {
		rules.fetching = make(chan struct{})
		go r.fetchRules(rules.current)
	}
	if fetching := rules.fetching; rules.current == nil && fetching != nil {
		rules.mu.Unlock()
		select {
		case <-fetching:
		case <-ctx.Done():
		}
		rules.mu.Lock()
	}
	if rules.current != nil || errors.Is(rules.err, client.ErrNoResponse) {
		return rules.current, nil
	}
	return nil, cmp.Or(withoutNodeStatus(rules.err), ctx.Err())
}

// fetchRules fetches the rules from a node, and caches the result. It needs no context, because the
// client's timeout bounds the call.
func (r *remote) fetchRules(previous *httpattrs.Extractor) {
	var x *httpattrs.Extractor
	sources, err := r.client.Rules(context.Background())
	if err == nil {
		x, err = httpattrs.New(sources, previous, r.health.Events.Failure(event.KeysUnavailable))
	}
	r.health.Note(err)
	rules := &r.rules
	rules.mu.Lock()
	defer rules.mu.Unlock()
	rules.err = err
	rules.nextFetch = time.Now().Add(rulesRetryInterval)
	if err == nil {
		rules.current = x
		rules.nextFetch = time.Now().Add(rulesTTL)
	}
	close(rules.fetching)
	rules.fetching = nil
}
