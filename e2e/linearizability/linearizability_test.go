// Package linearizability checks with Porcupine that engines which share a store decide as if they
// took their calls one at a time.
package linearizability

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/testenv"
)

const (
	orgQuota, userQuota, slots = 150, 70, 4
	clients, callsEach         = 6, 40
)

// ledger is the whole state of the policy below while its clock stands still.
type ledger struct {
	org, permits int64
	users        [3]int64
	finished     [clients * callsEach]bool
}

type action struct {
	user, ticket int
	cost, used   int64
	peek, finish bool
}

type result struct {
	// yes is whether a check was allowed, or a finish repeated.
	yes                bool
	org, user, permits int64
}

func (l ledger) step(a action) (ledger, result) {
	if a.finish {
		if l.finished[a.ticket] {
			return l, result{yes: true}
		}
		l.finished[a.ticket] = true
		l.org, l.users[a.user], l.permits = l.org+a.used-a.cost, l.users[a.user]+a.used-a.cost, l.permits-1
		return l, result{}
	}
	fits := l.org+a.cost <= orgQuota && l.users[a.user]+a.cost <= userQuota && l.permits < slots
	if fits && !a.peek {
		l.org, l.users[a.user], l.permits = l.org+a.cost, l.users[a.user]+a.cost, l.permits+1
	}
	return l, result{fits, max(orgQuota-l.org, 0), max(userQuota-l.users[a.user], 0), slots - l.permits}
}

// record runs the clients against the engines at once. Each ticket is finished
// twice, by whichever clients pick it up.
func record(r *rig, seed uint64) []porcupine.Operation {
	type open struct {
		action
		ticket string
	}
	tickets := make(chan open, 2*clients*callsEach)
	history := make([]porcupine.Operation, clients*callsEach)
	var clock atomic.Int64
	var running sync.WaitGroup
	for client := range clients {
		running.Go(func() {
			random := rand.New(rand.NewPCG(seed, uint64(client)))
			for i := client * callsEach; i < (client+1)*callsEach; i++ {
				o := open{action: action{user: random.IntN(3), ticket: i, cost: 1 + random.Int64N(8), peek: random.IntN(8) == 0}}
				if random.IntN(2) == 0 {
					select {
					case o = <-tickets:
						o.finish, o.used = true, random.Int64N(o.cost+2)
					default:
					}
				}
				start := clock.Add(1)
				var got result
				if o.finish {
					got.yes = r.finish(o.ticket, o.used)
				} else {
					d := r.decide(decision.Request{Attributes: []string{"user", fmt.Sprint(o.user)}, Costs: tokens(o.cost), Peek: o.peek})
					got = result{d.Allowed, d.Limits[0].Remaining.Digits, d.Limits[1].Remaining.Digits, d.Limits[2].Remaining.Digits}
					o.ticket = d.Ticket
				}
				history[i] = porcupine.Operation{ClientId: client, Input: o.action, Call: start, Output: got, Return: clock.Add(1)}
				if !o.finish && o.ticket != "" {
					tickets <- o
					tickets <- o
				}
			}
		})
	}
	running.Wait()
	return history
}

func TestEnginesOnOneRedisAreLinearizable(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	model := porcupine.Model{
		Init: func() any { return ledger{} },
		Step: func(state, input, output any) (bool, any) {
			next, want := state.(ledger).step(input.(action))
			return output == want, next
		},
	}
	algorithms := []string{"token_bucket", "fixed_window", "sliding_log", "sliding_window"}
	for seed := range 16 {
		for _, r := range []*rig{newRig(t, server), newRig(t, nil)} {
			limits := fmt.Sprintf(`{name: org, unit: tokens, rate: %d/h, algorithm: %s},
				{name: user, per: user, unit: tokens, rate: %d/h, algorithm: %s}, {name: slots, concurrency: %d}`,
				orgQuota, algorithms[seed%4], userQuota, algorithms[seed/4], slots)
			r.publish(limits)
			history := record(r, uint64(seed))
			testenv.Equal(t, limits, porcupine.CheckOperationsTimeout(model, history, time.Minute), porcupine.Ok)

			// The check must be able to fail.
			i := slices.IndexFunc(history, func(o porcupine.Operation) bool { return !o.Input.(action).finish })
			wrong := history[i].Output.(result)
			wrong.org = orgQuota + 1
			history[i].Output = wrong
			testenv.Equal(t, "a wrong history", porcupine.CheckOperationsTimeout(model, history, time.Minute), porcupine.Illegal)
		}
	}
}
