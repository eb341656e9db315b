package follow

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/reload"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

// script stands in for a control plane, to say what a real one of this release never would, on a clock that costs no time.
type script struct {
	mu      sync.Mutex
	state   fleet.State
	down    bool
	changed chan struct{}
	status  fleet.Status
	events  []string
	calls   int64
}

func (s *script) do(change func()) {
	s.mu.Lock()
	change()
	close(s.changed)
	s.changed = make(chan struct{})
	s.mu.Unlock()
	synctest.Wait()
}

func (s *script) publish(r fleet.Release, rows ...fleet.RowChange) {
	s.do(func() { s.state.Revision, s.state.Release, s.state.Rows = s.state.Revision+1, &r, rows })
}

func (s *script) Watch(ctx context.Context, c fleet.Cursor) (fleet.State, error) {
	for over := time.After(time.Duration(c.Wait) * time.Millisecond); ; {
		s.mu.Lock()
		state, down, changed := s.state, s.down, s.changed
		s.mu.Unlock()
		state.Whole = c.Epoch != state.Epoch
		if down {
			return fleet.State{}, errors.New("down")
		}
		if state.Whole || c.NeedsRelease || c.Revision != state.Revision {
			return state, nil
		}
		select {
		case <-changed:
		case <-over:
			return fleet.State{Epoch: c.Epoch, Revision: c.Revision}, nil
		case <-ctx.Done():
			return fleet.State{}, ctx.Err()
		}
	}
}

func (s *script) Report(_ context.Context, r fleet.Report) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.down {
		return errors.New("down")
	}
	s.status = r.Status
	for _, e := range r.Events {
		s.events = append(s.events, e.Kind+string(e.Details))
	}
	for _, batch := range r.Usage {
		for _, row := range batch.Rows {
			s.calls += row.Calls
		}
	}
	return nil
}

func (s *script) heard() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return fmt.Sprint(s.status.Version, " ", s.status.Refusal, " ", s.events)
}

type rig struct {
	*testing.T
	*Follower
	control *script
	dir     string
	end     func()
}

func version(n int64, keys string) fleet.Version {
	return fleet.Version{Number: n, Document: policy.Document{Source: "{lookup: {table: t, by: key}, limits: [{name: a, per: user, " + keys + "}]}"}}
}

func inBubble(t *testing.T, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{T: t, control: &script{state: fleet.State{Epoch: "first"}, changed: make(chan struct{})}, dir: t.TempDir(), end: func() {}}
		r.control.publish(fleet.Release{Enforced: version(1, "rate: 0/s")})
		r.restart()
		defer func() { r.end() }()
		test(r)
	})
}

func (r *rig) start() error {
	r.end()
	f := New(Options{Control: r.control, DataDir: r.dir, Logger: slog.New(slog.DiscardHandler)})
	counters, _ := memory.Open(memory.Options{})
	current, _ := reload.Start(engine.Options{Store: counters, Policy: policy.Empty(), Events: f.Events})
	r.Follower, r.end = f, func() {
		f.Stop()
		current.Close()
		f.Close()
		_ = counters.Close()
	}
	f.Attach(current)
	ctx, cancel := context.WithTimeout(r.Context(), time.Minute)
	defer cancel()
	return f.WaitForPolicy(ctx)
}

func (r *rig) restart() {
	r.Helper()
	if err := r.start(); err != nil {
		r.Fatal(err)
	}
	r.Start()
	synctest.Wait()
}

func (r *rig) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (r *rig) answers(want string, attributes ...string) {
	r.Helper()
	call := &engine.Call{Request: decision.Request{Attributes: attributes}}
	err := r.policy.Engine.Decide(r.Context(), call)
	if got := fmt.Sprint(call.Decision.PolicyVersion, " ", call.Decision.Reason); got != want || err != nil {
		r.Errorf("%v: got %s, %v, want %s", attributes, got, err, want)
	}
}

func (r *rig) reported(want ...string) {
	r.Helper()
	got := r.control.heard()
	if slices.ContainsFunc(want, func(text string) bool { return !strings.Contains(got, text) }) {
		r.Errorf("the control plane heard %s, want %q", got, want)
	}
}

func grant(user string, lasts time.Duration) []policy.Grant {
	return []policy.Grant{{Name: "7", Match: map[string][]string{"user": {user}}, Expires: time.Now().Add(lasts)}}
}

func TestNodeServesAndRestartsWithTheControlPlaneDown(t *testing.T) {
	inBubble(t, func(r *rig) {
		later := &fleet.Rollout{Version: 2, Stage: fleet.Scheduled, At: time.Now().Add(2 * time.Hour)}
		r.control.publish(fleet.Release{Enforced: version(1, "rate: 0/s"), Candidate: new(version(2, "rate: 9/s")), Rollout: later, Grants: grant("ann", time.Hour)},
			fleet.RowChange{Table: "t", Key: "k", Cells: map[string]string{"user": "ann"}})
		r.control.do(func() { r.control.down = true })
		r.pass(DefaultStaleAfter - time.Second)
		if r.Status().Stale {
			r.Error("it is stale too soon")
		}
		r.restart()
		r.pass(2 * time.Second)
		if !r.Status().Stale {
			r.Error("a restart made it fresh")
		}
		r.pass(time.Until(later.At) - time.Hour - time.Millisecond)
		r.answers("1 exempt", "key", "k")
		r.answers("1 exempt", "user", "ann")
		r.pass(time.Millisecond)
		r.answers("1 cost_too_large", "key", "k")
		r.pass(time.Hour - time.Millisecond)
		r.answers("1 cost_too_large")
		r.pass(time.Millisecond)
		r.answers("2 ok")
		r.restart()
		r.answers("2 ok")

		r.control.do(func() { r.control.down = false })
		r.pass(5 * time.Second)
		r.reported("2  [policy_stale", `exemption_used{"requests":2,"temporary":true}`, "policy_fresh")
		if left, _ := os.ReadDir(filepath.Join(r.dir, spoolName)); len(left) > 0 || r.Status().Stale {
			r.Errorf("%d events are left, and the status is %+v", len(left), r.Status())
		}
	})
}

func TestNodeKeepsItsVersionAndSaysWhy(t *testing.T) {
	inBubble(t, func(r *rig) {
		good := version(1, "rate: 0/s")
		for want, release := range map[string]fleet.Release{
			`version 2: line 1: unknown key "turbo"`: {Enforced: version(2, "rate: 9/s, turbo: true")},
			"could not take the rows":                {Enforced: fleet.Version{Number: 9, Document: good.Document, LacksRows: true}},
			"this node has no region":                {Enforced: version(3, "rate: 9/s, regions: {mode: home, home: eu}")},
			`does not know the stage "blue"`:         {Enforced: good, Candidate: new(version(4, "rate: 9/s")), Rollout: &fleet.Rollout{Stage: "blue"}},
			"cannot run version 5":                   {Enforced: good, Candidate: new(version(5, "rate: fast")), Rollout: &fleet.Rollout{Stage: fleet.Canary, By: "user", Percent: 100}},
		} {
			release.Grants = grant(want, time.Hour)
			r.control.publish(release)
			for range 2 {
				r.answers("1 cost_too_large", "user", "bob")
				r.answers("1 exempt", "user", want)
				r.reported("1 this node cannot run", want, "policy_rejected")
				r.restart()
			}
		}
		r.control.publish(fleet.Release{Enforced: version(6, "rate: 9/s")})
		r.reported("6  [")
	})
}

func TestLostDatabaseDoesNotPutTheStarterInForce(t *testing.T) {
	inBubble(t, func(r *rig) {
		starter := version(1, "rate: 9/s")
		starter.Starter = true
		r.control.do(func() {
			r.control.state = fleet.State{Epoch: "second", Revision: 1, Release: &fleet.Release{Enforced: starter}}
		})
		for range 2 {
			r.answers("1 cost_too_large")
			r.reported("only the starter policy")
			r.restart()
		}
		r.control.publish(fleet.Release{Enforced: version(2, "rate: 9/s")})
		r.answers("2 ok")
	})
}

func TestNodeWithADamagedCopyNeedsTheControlPlane(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.control.do(func() { r.control.down = true })
		if err := os.WriteFile(r.savedPath(), []byte(`{"format": 1, "rel`), 0o600); err != nil {
			r.Fatal(err)
		}
		if err := r.start(); !errors.Is(err, ErrNoVersion) {
			r.Errorf("got %v", err)
		}
		r.control.do(func() { r.control.down = false })
		r.restart()
		r.answers("1 cost_too_large")
	})
}

func TestLargeCopyTakesChangesAtItsEnd(t *testing.T) {
	inBubble(t, func(r *rig) {
		release := fleet.Release{Enforced: version(1, "rate: 0/s"), Grants: grant("ann", time.Hour)}
		ann := func(key string) fleet.RowChange {
			return fleet.RowChange{Table: "t", Key: key, Cells: map[string]string{"user": "ann"}}
		}
		var rows []fleet.RowChange
		for n := range 4000 {
			rows = append(rows, ann(fmt.Sprint(n)))
		}
		r.control.publish(release, rows...)
		r.control.do(func() {
			r.control.state = fleet.State{Epoch: "first", Revision: 3, Rows: []fleet.RowChange{ann("new"), {Table: "t", Key: "7"}}}
		})
		r.answers("1 exempt", "key", "new")
		r.answers("1 cost_too_large", "key", "7")
		if err := appendLine(r.savedPath(), []byte(`{"from": 3, "epo`)); err != nil {
			r.Fatal(err)
		}
		release.Enforced.Number = 2
		r.control.publish(release, ann("newer"))
		r.control.do(func() { r.control.down = true })
		r.restart()
		for key, want := range map[string]string{"1": "2 exempt", "7": "2 cost_too_large", "new": "2 exempt", "newer": "2 exempt"} {
			r.answers(want, "key", key)
		}
		if content, _ := os.ReadFile(r.savedPath()); strings.Count(string(content), "\n") != 3 {
			r.Error("the copy was written anew")
		}
	})
}

func TestFullSpoolCountsWhatItDrops(t *testing.T) {
	s := openSpool("", nil, nil)
	for range maxSpooled + 3 {
		s.add("n", event.Event{Time: time.Now(), Kind: event.StoreFailing})
	}
	var all []fleet.Event
	for more := true; more; {
		batch := s.next()
		all, more = append(all, batch...), s.delivered("n", batch)
	}
	if last := all[len(all)-1]; len(all) != maxSpooled+1 || last.Kind+string(last.Details) != `events_dropped{"count":3}` {
		t.Errorf("got %d, and last %+v", len(all), last)
	}
}
