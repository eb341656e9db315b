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

// take puts a state in force, and then on disk.
func (f *Follower) take(s fleet.State) {
	f.mu.Lock()
	defer f.unlock()
	defer func() {
		close(f.taken)
		f.taken = make(chan struct{})
	}()
	changed := s.Release != nil || s.Epoch != f.cursor.Epoch || s.Revision != f.cursor.Revision
	f.cursor.Epoch = s.Epoch
	f.cursor.Revision = s.Revision
	f.cursor.NeedsRelease = f.cursor.NeedsRelease && s.Release == nil
	if f.holds(s) {
		return
	}
	f.heard = time.Now()
	if !changed {
		f.touch()
		return
	}
	since := f.kept.Revision
	keys := f.kept.apply(s)
	if s.Release != nil {
		f.wanted = *s.Release
		f.adopt()
	} else {
		for _, p := range f.policy.Engine.Plan().Policies() {
			if f.fillsRows(p) && s.Whole {
				f.fill(p)
			} else if f.fillsRows(p) && keys[tableOf(p.Lookup)] != nil {
				f.warnOfRows(p.Lookup.PatchTable(f.kept.Tables[tableOf(p.Lookup)], keys[tableOf(p.Lookup)]))
			}
		}
	}
	f.saveChange(since, s)
}

// holds keeps a control plane that has lost its database from putting the
// starter policy in the place of a fleet's own.
func (f *Follower) holds(s fleet.State) bool {
	switch {
	case s.Release == nil:
	case s.Release.Enforced.Starter && f.hasPlan && !f.HasFile && s.Epoch != f.kept.Epoch && !f.kept.Release.Enforced.Starter:
		f.holding = true
		f.refuse(
			errors.New(
				"the control plane has a new database with only the starter policy; restore a backup or enforce a version there, or delete " + keptName + " from this node's data dir",
			),
		)
	case f.holding:
		// The rows that came meanwhile were passed over.
		f.holding, f.cursor = false, fleet.Cursor{NeedsRelease: true}
		return true
	}
	return f.holding
}

// adopt runs as much of what is wanted as this node can. Exemptions and rows
// change even while it keeps an old version.
func (f *Follower) adopt() {
	if f.OnForces != nil {
		f.OnForces(f.wanted.Forces)
	}
	if f.HasFile && f.file == nil {
		return
	}
	whole := f.wanted
	enforced := fleet.Release{Enforced: whole.Enforced, Grants: whole.Grants}
	tries := []fleet.Release{whole, enforced, {Enforced: f.kept.Release.Enforced, Grants: whole.Grants}}
	if at := scheduledAt(whole); !at.IsZero() && !time.Now().Before(at) {
		tries[0] = fleet.Release{Enforced: *whole.Candidate, Grants: whole.Grants}
	}
	var refusal error
	for _, release := range tries {
		err := f.run(release)
		refusal = cmp.Or(refusal, err)
		if err == nil {
			f.kept.Release, f.kept.Release.Forces = release, whole.Forces
			break
		}
	}
	f.refuse(refusal)
	wake(f.planned)
}

func scheduledAt(r fleet.Release) time.Time {
	if r.Rollout == nil || r.Candidate == nil || r.Rollout.Stage != fleet.Scheduled {
		return time.Time{}
	}
	return r.Rollout.At
}

func (f *Follower) refuse(err error) {
	text := ""
	if err != nil {
		text = fmt.Sprintf("%.1000s", err)
	}
	if text != "" && text != f.refusal {
		f.Events.Emit(
			slog.LevelError,
			event.PolicyRejected,
			slog.Int64("keeping_version", f.versionInForce()),
			slog.String("error", text),
		)
	}
	f.refusal = text
}

func (f *Follower) versionInForce() int64 { return f.policy.Engine.Plan().Enforced.Number }

func (f *Follower) run(r fleet.Release) error {
	if f.file != nil {
		r = fleet.Release{Enforced: f.file.Version, Grants: r.Grants}
	}
	plan, err := f.plan(r)
	if err != nil {
		return err
	}
	old := f.policy.Engine.Plan()
	if err := f.policy.SetPlan(plan); err != nil {
		return cannotRun(r.Enforced.Number, err)
	}
	f.uses.retire(old)
	if (old.Enforced.Number != plan.Enforced.Number || !f.hasPlan || plan.Enforced.Number == 0) && f.OnVersion != nil {
		f.OnVersion(plan.Enforced)
	}
	f.hasPlan = true
	if r.Rollout != nil && (f.kept.Release.Rollout == nil || !f.kept.Release.Rollout.Since.Equal(r.Rollout.Since)) {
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

func (f *Follower) plan(r fleet.Release) (plan engine.Plan, err error) {
	plan.Enforced, err = f.compile(r.Enforced, policy.Extras{Grants: r.Grants})
	if err != nil || r.Rollout == nil || r.Candidate == nil {
		return plan, err
	}
	candidate, err := f.compile(*r.Candidate, policy.Extras{Grants: r.Grants, Reads: []string{r.Rollout.By}})
	if err != nil {
		return plan, err
	}
	switch r.Rollout.Stage {
	case fleet.Scheduled: // compiling it now shows any trouble before its time
	case fleet.Shadow:
		plan.Candidate = candidate
		plan.Run = r.Rollout.Run
		plan.Since = r.Rollout.Since
	case fleet.Canary:
		share := int64(math.Round(r.Rollout.Percent * policy.Whole / 100))
		plan.Candidate, plan.Canary = candidate, candidate.NewCanary(
			r.Rollout.By,
			share,
			r.Rollout.Include,
			candidate.Number,
		)
		plan.Run = r.Rollout.Guard
		plan.Since = r.Rollout.GuardedSince
	default:
		err = cannotRun(candidate.Number, fmt.Errorf("it does not know the stage %.64q; upgrade it", r.Rollout.Stage))
	}
	return plan, err
}

func (f *Follower) compile(v fleet.Version, extras policy.Extras) (engine.Version, error) {
	extras.Reads = append(extras.Reads, f.reads...)
	p, err := v.Compile(extras)
	if err == nil {
		err = f.policy.Accepts(p)
	}
	if err == nil && f.file != nil && p.Lookup.File() != "" {
		err = p.Lookup.SetRows(f.file.rows)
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
	f.fill(p)
	return engine.Version{Policy: p, Number: v.Number}, nil
}

func tableOf(l *policy.Lookup) string {
	if l.File() != "" {
		return fleet.FileTable
	}
	return l.Table
}

// fillsRows is false for a lookup that has the node's own file.
func (f *Follower) fillsRows(p *policy.Policy) bool {
	return p.Lookup != nil && (!f.HasFile || p.Lookup.File() == "")
}

func (f *Follower) fill(p *policy.Policy) {
	if f.fillsRows(p) {
		f.warnOfRows(p.Lookup.SetTable(f.kept.Tables[tableOf(p.Lookup)]))
	}
}

func (f *Follower) warnOfRows(faults []string) {
	for _, fault := range faults {
		f.Events.Warning(event.PolicyWarning)("a part of the lookup's table is passed over: " + fault)
	}
}

// SetGateway says what the node's gateway has, and which attributes it needs of the policy.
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

// pinned is the node's own policy file, and the last good content of its lookup's.
type pinned struct {
	fleet.Version
	rows []byte
}

// Pin puts the node's own file in force. After an error the old one stays.
func (f *Follower) Pin(v fleet.Version, rows []byte) error {
	f.mu.Lock()
	defer f.unlock()
	old := f.file
	f.file = &pinned{v, rows}
	err := f.run(f.wanted)
	if err != nil {
		f.file = old
		return errors.Unwrap(err)
	}
	f.refusal = ""
	wake(f.reportNow)
	return nil
}

// PinRows replaces the rows of the pinned policy's lookup, which must have a file.
func (f *Follower) PinRows(content []byte) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	err := f.policy.Engine.Plan().Enforced.Lookup.SetRows(content)
	if err == nil {
		f.file.rows = content
	}
	return err
}
