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
	// rulesLife is how long a node's rules for attributes are used before they are fetched anew.
	rulesLife = 5 * time.Second
	// rulesRetry is the pause between tries while there are none.
	rulesRetry = 250 * time.Millisecond
)

// nodeRules is a node's rules for attributes. The last ones fetched outlive its outage.
type nodeRules struct {
	mu      sync.Mutex
	current *httpattrs.Extractor
	err     error
	due     time.Time
	// fetching is nil unless a fetch is in progress, and is closed at its end.
	fetching chan struct{}
}

// extractor waits only if there are no rules yet. It gives neither them nor an
// error if no node answers.
func (r *remote) extractor(ctx context.Context) (*httpattrs.Extractor, error) {
	rules := &r.rules
	rules.mu.Lock()
	defer rules.mu.Unlock()
	if rules.fetching == nil && time.Now().After(rules.due) {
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
	if rules.current != nil || errors.Is(rules.err, client.ErrNoAnswer) {
		return rules.current, nil
	}
	return nil, cmp.Or(rules.err, ctx.Err())
}

// fetchRules is bounded by the client's timeout.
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
	rules.err, rules.due = err, time.Now().Add(rulesRetry)
	if err == nil {
		rules.current, rules.due = x, time.Now().Add(rulesLife)
	}
	close(rules.fetching)
	rules.fetching = nil
}
