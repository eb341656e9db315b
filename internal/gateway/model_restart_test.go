package gateway

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/reload"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/limit/store/redis"
	"github.com/weirhq/weir/internal/testenv"
)

const journalFile = "model-calls"

// restartRig is a gateway with a data dir, on a clock that the test moves. A kill is a copy of the
// journal, from which another gateway starts. The killed gateway's calls stay unanswered.
type restartRig struct {
	*modelRig
	counters *steppedStore
	now      atomic.Int64
}

// steppedStore can be taken down, and counts the steps that it has applied, by their action.
type steppedStore struct {
	downStore
	applied [store.Undo + 1]atomic.Int64
}

func (s *steppedStore) Apply(ctx context.Context, step *store.Step) error {
	err := s.downStore.Apply(ctx, step)
	if err == nil {
		s.applied[step.Ticket.Action].Add(1)
	}
	return err
}

// onBothStores runs the test at noon, with the given limits.
func onBothStores(t *testing.T, policy string, test func(*restartRig)) {
	t.Parallel()
	for _, kind := range []string{"memory", "redis"} {
		t.Run(kind, func(t *testing.T) {
			r := &restartRig{modelRig: newModelRig(t, "", "llm: true", policy), counters: &steppedStore{}}
			r.now.Store(time.Date(2031, 3, 3, 12, 0, 0, 0, time.UTC).UnixMicro())
			var err error
			if kind == "redis" {
				options := redis.Options{URL: testenv.StartRedis(t).URL(), Timeout: time.Minute, Clock: r.now.Load}
				r.counters.Store, err = redis.Open(options)
			} else {
				r.counters.Store, err = memory.Open(memory.Options{Clock: r.now.Load})
			}
			r.check(err)
			t.Cleanup(func() { _ = r.counters.Close() })
			p, _ := r.Policy.Engine.Policy()
			inForce, err := reload.Start(engine.Options{Store: r.counters, Policy: p, Clock: r.now.Load})
			r.check(err)
			t.Cleanup(inForce.Close)
			r.DataDir = r.dir
			r.usePolicy(inForce)
			r.check(r.ReadCalls())
			r.ResumeCalls(func(error) {})
			test(r)
		})
	}
}

func (r *restartRig) pass(d time.Duration) { r.now.Add(d.Microseconds()) }

// journal returns what a kill would leave of the journal now.
func (r *restartRig) journal() []byte {
	content, err := os.ReadFile(filepath.Join(r.DataDir, journalFile))
	if err != nil {
		r.Error(err)
	}
	return content
}

// restartFrom runs another gateway on the journal until it has tried to finish one ticket.
func (r *restartRig) restartFrom(journal []byte) {
	r.Helper()
	options := r.Options
	options.DataDir = r.TempDir()
	r.check(os.WriteFile(filepath.Join(options.DataDir, journalFile), journal, 0o600))
	g := New(options)
	defer g.Close()
	r.check(g.Load(r.table.Load().routes.File))
	r.check(g.ReadCalls())
	finishes := &r.counters.applied[store.Finish]
	before := finishes.Load()
	g.ResumeCalls(func(error) {})
	testenv.Eventually(r, "the finish", func() bool { return finishes.Load() > before })
}

// beginUncapped starts a call that reserves 131,080 tokens. After a kill it costs 16,392.
func (r *restartRig) beginUncapped() { r.Cleanup(r.begin(body("m", `"stream":true`))) }

func TestAKilledCallIsSettledOnceHoweverLateItsNodeReturns(t *testing.T) {
	var each []string
	for _, name := range []string{"fixed_window", "sliding_window", "sliding_log"} {
		each = append(each, fmt.Sprintf("{name: %s, unit: tokens, rate: 10M/day, algorithm: %[1]s}", name))
	}
	onBothStores(t, limits(each...), func(r *restartRig) {
		r.beginUncapped()
		killed := r.journal()
		r.expect("what the reservation leaves", r.left(), "9868920 9868920 9868920")
		// The second start is that of a node whose power was cut before it had saved the first.
		for range 2 {
			r.pass(time.Hour)
			r.restartFrom(killed)
			r.expect("what is left", r.left(), "9983608 9983608 9983608")
		}
	})
}

func TestAResumedCallIsReportedUnderItsFirstID(t *testing.T) {
	onBothStores(t, limits(budget), func(r *restartRig) {
		ids := make(chan string, 2)
		r.onUsage = func(u fleet.Usage) { ids <- u.Call }
		journals := make(chan []byte, 1)
		r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
			journals <- r.journal()
			r.provider.ServeHTTP(w, request)
		})
		r.call(chat, body("m", `"max_tokens":50`))
		// A power cut has lost the journal's record of the call's end.
		r.restartFrom(<-journals)
		if first, second := <-ids, <-ids; first == "" || second != first {
			r.Errorf("the call was reported as %q and then as %q", first, second)
		}
	})
}

func TestAKilledCallRefundsNothingToALaterWindow(t *testing.T) {
	const plan = "{name: plan, unit: tokens, rate: 10M/day, algorithm: fixed_window}"
	onBothStores(t, limits(plan), func(r *restartRig) {
		r.beginUncapped()
		killed := r.journal()
		r.pass(13 * time.Hour)
		r.call(chat, body("m", `"max_tokens":50`), "X-Usage", "200000 50")
		r.restartFrom(killed)
		r.expect("what is left", r.left(), 10_000_000-200_050)
	})
}

func TestACallThatEndedInAnOutageIsSettledOnceAfterAKill(t *testing.T) {
	onBothStores(t, limits(budget), func(r *restartRig) {
		r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
			r.counters.isDown.Store(true)
			r.provider.ServeHTTP(w, request)
		})
		r.call(chat, body("m", `"max_tokens":500`))
		testenv.Eventually(r, "a second try", func() bool { return r.counters.failed.Load() > 1 })
		killed := r.journal()
		r.Close()
		r.counters.isDown.Store(false)
		for range 2 {
			r.pass(time.Hour)
			r.restartFrom(killed)
			r.expect("what is left", r.left(), 9982)
		}
	})
}

func TestABriefCallCostsNoRenewal(t *testing.T) {
	onBothStores(t, limits(budget), func(r *restartRig) {
		r.expect("the call", r.call(chat, body("m", `"max_tokens":50`)).status, 200)
		r.expect("renewals", r.counters.applied[store.Renew].Load(), 0)
	})
}
