package llmproxy

import (
	"context"
	"net/http"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/base/sleep"
)

// A call whose input the gateway cannot count, such as a stored file, reserves too little. A client
// that hangs up on such a call and calls again could start many before the first is charged. So
// while abandoned calls of this kind await their usage, and the budget might not cover them all,
// the next one waits for them.
const (
	// unseenInput is the number of input tokens assumed for a call whose input the gateway cannot
	// count.
	unseenInput = 128 << 10
	// unseenStep is how often a call that waits for abandoned calls to be charged checks again. It
	// is also the time that the server is given to notice a hang-up.
	unseenStep = 50 * time.Millisecond
	// unseenWait is the longest that a call waits for abandoned calls to be charged.
	unseenWait = 5 * time.Second
)

// unseenCalls tracks one budget's attempts in flight whose input the gateway cannot count, such as
// a stored file. Each attempt's context shows whether its client has hung up. It is safe for
// concurrent use.
type unseenCalls struct {
	mu      sync.Mutex
	clients map[*attempt]context.Context
}

func (u *unseenCalls) add(client context.Context, a *attempt) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.clients == nil {
		u.clients = map[*attempt]context.Context{}
	}
	u.clients[a] = client
}

func (u *unseenCalls) remove(a *attempt) {
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(u.clients, a)
}

// count returns the number of attempts in flight, and how many of them have lost their client.
func (u *unseenCalls) count() (all, abandoned int64) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, client := range u.clients {
		if client.Err() != nil {
			abandoned++
		}
	}
	return int64(len(u.clients)), abandoned
}

// awaitUnseen delays an attempt whose input cannot be counted, while abandoned attempts of the same
// kind have yet to be charged and a budget might not cover them all. After unseenWait, it returns a
// 429 problem that asks for a retry.
func (v reserver) awaitUnseen() error {
	a := v.attempt
	supposed := a.estimator
	supposed.history += unseenInput
	for _, b := range a.unseenIn {
		each := supposed.costIn(b.limit, 0)
		began := time.Now()
		// At first all attempts count, since a hang-up may not have been noticed yet.
		others, _ := b.unseen.count()
		for others > 0 && (others+1)*each > b.left.Load() {
			if time.Since(began) > unseenWait || sleep.For(v.request.In.Context(), unseenStep) != nil {
				return httperr.Problem{
					Status:     http.StatusTooManyRequests,
					Code:       "rate_limit_exceeded",
					Detail:     "Calls that were abandoned have yet to be charged to this budget. Try again shortly.",
					RetryAfter: unseenWait,
				}
			}
			_, others = b.unseen.count()
		}
	}
	return nil
}

// noteUnseen registers an admitted attempt with each of its budgets, if its input cannot be
// counted. The attempt stays registered until it is settled.
func (v reserver) noteUnseen() {
	a := v.attempt
	if a.unseenIn == nil {
		return
	}
	d := &v.request.Limits.Decision
	for i := range d.Limits {
		if l := &d.Limits[i]; isSpendable(l.Applied) {
			a.service.memory.budget(l.Applied).left.Store(l.Remaining.Digits)
		}
	}
	for _, b := range a.unseenIn {
		b.unseen.add(v.request.In.Context(), a)
	}
}
