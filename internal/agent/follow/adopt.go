package follow

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
)

// applyState puts a state from the control plane into effect, and then saves it to disk.
func (f *Follower) applyState(s fleet.State) {
	f.mu.Lock()
	defer f.unlock()
	defer func() {
		close(f.applied)
		f.applied = make(chan struct{})
	}()
	changed := s.Release != nil || s.Epoch != f.cursor.Epoch || s.Revision != f.cursor.Revision
	f.cursor.Epoch = s.Epoch
	f.cursor.Revision = s.Revision
	f.cursor.NeedsRelease = f.cursor.NeedsRelease && s.Release == nil
	if f.shouldIgnore(s) {
		return
	}
	f.lastContact = time.Now()
	if !changed {
		f.touch()
		return
	}
	since := f.saved.Revision
	keys := f.saved.apply(s)
	if s.Release != nil {
		f.wanted = *s.Release
		f.adopt()
	} else {
		f.updateRows(s.Whole, keys)
	}
	f.saveChange(since, s)
}

// shouldIgnore reports whether s must not be applied. A control plane that has lost its database
// serves the starter policy, which must not replace the fleet's real policy. The caller must hold
// f.mu.
func (f *Follower) shouldIgnore(s fleet.State) bool {
	if s.Release == nil {
		return f.ignoring
	}
	isNewDatabase := s.Release.Enforced.Starter && s.Epoch != f.saved.Epoch
	runsFleetPolicy := f.hasPlan && !f.HasFile && !f.saved.Release.Enforced.Starter
	switch {
	case isNewDatabase && runsFleetPolicy:
		f.ignoring = true
		f.setRefusal(errors.New("the control plane has a new database with only the starter policy; " +
			"restore a backup or enforce a version there, or delete " + savedName + " from this node's data dir"))
	case f.ignoring:
		// The control plane has a real policy again. Row changes were ignored in the meantime, so
		// reset the cursor to fetch everything.
		f.ignoring = false
		f.cursor = fleet.Cursor{NeedsRelease: true}
		return true
	}
	return f.ignoring
}

// adopt runs as much of f.wanted as this node can. It tries the whole release, then the enforced
// version alone, and then the version that it already runs. Exemptions and rows are updated in
// every case. The caller must hold f.mu.
func (f *Follower) adopt() {
	if f.OnForces != nil {
		f.OnForces(f.wanted.Forces)
	}
	if f.HasFile && f.pinned == nil {
		return
	}
	whole := f.wanted
	enforced := fleet.Release{Enforced: whole.Enforced, Grants: whole.Grants}
	previous := fleet.Release{Enforced: f.saved.Release.Enforced, Grants: whole.Grants}
	tries := []fleet.Release{whole, enforced, previous}
	if at := scheduledAt(whole); !at.IsZero() && !time.Now().Before(at) {
		tries[0] = fleet.Release{Enforced: *whole.Candidate, Grants: whole.Grants}
	}
	var refusal error
	for _, release := range tries {
		err := f.runRelease(release)
		refusal = cmp.Or(refusal, err)
		if err == nil {
			f.saved.Release = release
			f.saved.Release.Forces = whole.Forces
			break
		}
	}
	f.setRefusal(refusal)
	wake(f.upkeepNow)
}

// scheduledAt returns when the release's candidate is due to be enforced, or the zero time if it is
// not scheduled.
func scheduledAt(r fleet.Release) time.Time {
	if r.Rollout == nil || r.Candidate == nil || r.Rollout.Stage != fleet.Scheduled {
		return time.Time{}
	}
	return r.Rollout.At
}

// setRefusal records why the node is not running what it was sent, or clears that if err is nil. It
// emits an event when the reason is new.
func (f *Follower) setRefusal(err error) {
	text := ""
	if err != nil {
		text = fmt.Sprintf("%.1000s", err)
	}
	if text != "" && text != f.refusal {
		f.Events.Emit(
			slog.LevelError,
			event.PolicyRejected,
			slog.Int64("keeping_version", f.enforcedVersion()),
			slog.String("error", text),
		)
	}
	f.refusal = text
}

func (f *Follower) enforcedVersion() int64 { return f.policy.Engine.Plan().Enforced.Number }

// runRelease compiles r and installs it in the engine. If the node has its own policy file, that
// takes the place of the versions in r. After an error the engine keeps its old plan. The caller
// must hold f.mu.
func (f *Follower) runRelease(r fleet.Release) error {
	if f.pinned != nil {
		r = fleet.Release{Enforced: f.pinned.Version, Grants: r.Grants}
	}
	plan, err := f.buildPlan(r)
	if err != nil {
		return err
	}
	old := f.policy.Engine.Plan()
	if err := f.policy.SetPlan(plan); err != nil {
		return cannotRun(r.Enforced.Number, err)
	}
	f.exemptions.retire(old)
	// Version 0 is a policy file that has no number, so its content may have changed.
	isNewVersion := old.Enforced.Number != plan.Enforced.Number || !f.hasPlan || plan.Enforced.Number == 0
	if isNewVersion && f.OnVersion != nil {
		f.OnVersion(plan.Enforced)
	}
	f.hasPlan = true
	if r.Rollout != nil && (f.saved.Release.Rollout == nil || !f.saved.Release.Rollout.Since.Equal(r.Rollout.Since)) {
		f.Events.Emit(
			slog.LevelInfo,
			event.RolloutLoaded,
			slog.Int64("candidate", r.Rollout.Version),
			slog.String("stage", string(r.Rollout.Stage)),
		)
	}
	return nil
}

func cannotRun(version int64, err error) error {
	return fmt.Errorf("this node cannot run version %d: %w", version, err)
}

// buildPlan compiles the enforced version and any candidate into a plan for the engine.
func (f *Follower) buildPlan(r fleet.Release) (plan engine.Plan, err error) {
	plan.Enforced, err = f.compile(r.Enforced, policy.Extras{Grants: r.Grants})
	if err != nil || r.Rollout == nil || r.Candidate == nil {
		return plan, err
	}
	candidate, err := f.compile(*r.Candidate, policy.Extras{Grants: r.Grants, Reads: []string{r.Rollout.By}})
	if err != nil {
		return plan, err
	}
	switch r.Rollout.Stage {
	case fleet.Scheduled:
		// The candidate does not run yet. It was compiled only so that errors show up early.
	case fleet.Shadow:
		plan.Candidate = candidate
		plan.Run = r.Rollout.Run
		plan.Since = r.Rollout.Since
	case fleet.Canary:
		share := int64(math.Round(r.Rollout.Percent * policy.Whole / 100))
		plan.Candidate = candidate
		plan.Canary = candidate.NewCanary(r.Rollout.By, share, r.Rollout.Include, candidate.Number)
		plan.Run = r.Rollout.Guard
		plan.Since = r.Rollout.GuardedSince
	default:
		err = cannotRun(candidate.Number, fmt.Errorf("it does not know the stage %.64q; upgrade it", r.Rollout.Stage))
	}
	return plan, err
}

// compile compiles one version, checks that this node can run it, and fills its lookup with rows.
func (f *Follower) compile(v fleet.Version, extras policy.Extras) (engine.Version, error) {
	extras.Reads = append(extras.Reads, f.reads...)
	p, err := v.Compile(extras)
	if err == nil {
		err = f.policy.Accepts(p)
	}
	if err == nil && f.pinned != nil && p.Lookup.File() != "" {
		err = p.Lookup.SetRows(f.pinned.rows)
	}
	if err == nil && !f.HasFile && v.LacksRows {
		err = errors.New("the control plane could not take the rows of its lookup's file; its log says why")
	}
	if err != nil {
		return engine.Version{}, cannotRun(v.Number, err)
	}
	for _, voided := range p.Voided {
		f.Events.Warning(event.PolicyWarning)(fmt.Sprintf("in version %d, temporary %v", v.Number, voided))
	}
	f.fillRows(p)
	return engine.Version{Policy: p, Number: v.Number}, nil
}

// SetGateway records the routes and upstreams of the node's gateway, for reports, and the
// attributes that the gateway reads from the policy. If those attributes have changed, it
// recompiles the policy before it returns.
func (f *Follower) SetGateway(names fleet.GatewayNames, reads []string) {
	f.mu.Lock()
	defer f.unlock()
	changed := !slices.Equal(f.reads, reads)
	f.gateway = &names
	f.reads = reads
	if changed && f.hasPlan {
		f.adopt()
	}
}
