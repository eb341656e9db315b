package gateway

import (
	"context"
	"net/http"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/base/sleep"
)

// A call whose input the gateway cannot see reserves too little. A client that hangs up on one and
// calls again could start many before the first is charged. So while such calls await their
// usage, and the budget might not hold them all, the next one waits for them.
const (
	// unseenInput is what each is then supposed to read, in tokens.
	unseenInput = 128 << 10
	// unseenStep is also the time that the server is given to notice a hang-up.
	unseenStep, unseenWait = 50 * time.Millisecond, 5 * time.Second
)

// unseenCalls has a budget's calls of unknown input that are in progress, with their clients' contexts.
type unseenCalls struct {
	mu      sync.Mutex
	clients map[*reservation]context.Context
}

func (u *unseenCalls) add(client context.Context, r *reservation) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.clients == nil {
		u.clients = map[*reservation]context.Context{}
	}
	u.clients[r] = client
}

func (u *unseenCalls) remove(r *reservation) {
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(u.clients, r)
}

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

func (m *modelCall) hasUnseenInput() bool {
	return m.request.HasUnseenInput || m.request.Continues != "" && m.history == 0
}

// awaitUnseen returns nil once the call may be decided, and otherwise a refusal that asks for a retry.
func (m *modelCall) awaitUnseen(r *reservation) error {
	for _, b := range r.unseenIn {
		known := m.history
		m.history += unseenInput
		each := m.costIn(b.limit, r, 0)
		m.history = known
		fits := func(others int64) bool { return others == 0 || (others+1)*each <= b.left.Load() }

		all, _ := b.unseen.count()
		for began := time.Now(); !fits(all); _, all = b.unseen.count() {
			if time.Since(began) > unseenWait || sleep.For(m.in.Context(), unseenStep) != nil {
				return httperr.Problem{
					Status: http.StatusTooManyRequests, Code: "rate_limit_exceeded", RetryAfter: unseenWait,
					Detail: "Calls that were abandoned have yet to be charged to this budget. Try again shortly.",
				}
			}
		}
	}
	return nil
}

// noteUnseen comes after the call was admitted. settle ends it.
func (m *modelCall) noteUnseen(r *reservation) {
	if r.unseenIn == nil {
		return
	}
	for i := range m.call.Decision.Limits {
		if l := &m.call.Decision.Limits[i]; isSpendable(l.Applied) {
			m.models.budget(l.Applied).left.Store(l.Remaining.Digits)
		}
	}
	for _, b := range r.unseenIn {
		b.unseen.add(m.in.Context(), r)
	}
}
