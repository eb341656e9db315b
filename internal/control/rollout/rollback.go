package rollout

import (
	"strings"
	"sync"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/versions"
	"github.com/weirhq/weir/internal/limit/policy"
)

// RollbackRequest asks for a rollback.
type RollbackRequest struct {
	Reason string `json:"reason,omitempty"`
	// From, if set, must be the version that the rollback takes back. It keeps two people who react
	// to one incident from rolling back twice.
	From int64 `json:"from,omitempty"`
}

// Rollback describes what a rollback did, or would do.
type Rollback struct {
	// Version is the version that is enforced afterwards.
	Version int64 `json:"version"`
	// From is the version that is rolled back.
	From int64 `json:"from"`
	// Stage is the stage of the rollout that ends, or empty if From was enforced.
	Stage fleet.Stage `json:"stage,omitempty"`
	// Changes lists the differences from the version From to Version. It is empty if From was in
	// shadow or scheduled.
	Changes []policy.Change `json:"changes"`
	// Weakens lists the ways in which the rollback may admit callers who are denied now. Such a
	// rollback needs an admin.
	Weakens []string `json:"weakens,omitempty"`
}

// RollBack ends the rollout if there is one. Otherwise it returns to the version that the enforced
// version replaced.
func (m Manager) RollBack(request RollbackRequest) (Rollback, error) {
	tx := m.tx
	plan, err := m.PlanRollback(request.From)
	if err != nil {
		return plan, err
	}
	if tx.Rollout != nil {
		endRollout(tx, request.Reason)
		return plan, nil
	}
	if plan.Weakens != nil && !tx.Actor.Role.May(access.Admin) {
		const format = "going back to version %d may let in callers who are kept out now, so it needs an admin: %s"
		return plan, refusal.Forbidden.New(format, plan.Version, joinFirst(plan.Weakens)).With(refusal.RollbackWeakens)
	}
	markRolledBack(tx, tx.Enforced)
	tx.Audit("version_rolled_back", versions.Subject(tx.Enforced), audit.Details{
		"to":      plan.Version,
		"reason":  request.Reason,
		"changes": versions.Summarize(plan.Changes),
		"weakens": joinFirst(plan.Weakens),
	})
	tx.Enforced = plan.Version
	tx.Release()
	return plan, nil
}

// PlanRollback returns what RollBack would do, and changes nothing. Unless from is 0, it refuses a
// rollback that would take back any other version.
func (m Manager) PlanRollback(from int64) (Rollback, error) {
	tx := m.tx
	plan := Rollback{Version: tx.Enforced, From: tx.Enforced, Changes: []policy.Change{}}
	if tx.Rollout != nil {
		plan.From = tx.Rollout.Version
		plan.Stage = tx.Rollout.Stage
	}
	if from != 0 && from != plan.From {
		return plan, refusal.Conflict.New("a rollback would now take back version %d, not %d", plan.From, from)
	}
	if tx.Rollout != nil {
		// Ending a rollout only leaves the enforced version in place, so it must work even if a
		// policy fails to compile.
		enforced, candidate, err := m.versions.EnforcedAnd(plan.From)
		if err == nil && plan.Stage == fleet.Canary {
			plan.Changes = policy.Diff(candidate, enforced)
		}
		return plan, nil
	}
	const selectBase = `SELECT number, author FROM versions
		WHERE number = (SELECT base FROM versions WHERE number = $1)`
	var author string
	if !tx.Get(selectBase, []any{tx.Enforced}, &plan.Version, &author) {
		return plan, refusal.Conflict.New("no version was enforced before version %d", tx.Enforced)
	}
	if author == access.System.Name {
		const format = "before version %d there was only the starter policy, which is never rolled back to; " +
			"correct the file and apply or propose it"
		return plan, refusal.Conflict.New(format, tx.Enforced)
	}
	if enforced, target, err := m.versions.EnforcedAnd(plan.Version); err == nil {
		plan.Changes = policy.Diff(enforced, target)
	}
	plan.Weakens = m.weakenings(plan.Version)
	return plan, nil
}

// markRolledBack records that a version was rolled back. It also withdraws the consent for the
// version to reset budgets, since that was given for the usage that the budgets had at the time.
func markRolledBack(tx *state.Tx, number int64) {
	tx.Exec(`UPDATE standings SET past = $1, acknowledged = 'null' WHERE version = $2`, versions.RolledBack, number)
}

// checkReturn lets only an admin promote a rolled-back version that may admit callers who are
// denied now. Otherwise an old approval could undo a rollback that shut those callers out.
func (m Manager) checkReturn(v *versions.Version) error {
	isPastShadow := v.Rollout != nil && v.Rollout.Stage != fleet.Shadow
	if isPastShadow || m.tx.Actor.Role.May(access.Admin) {
		return nil
	}
	if !m.tx.Exists(`SELECT 1 FROM standings WHERE version = $1 AND past = $2`, v.Number, versions.RolledBack) {
		return nil
	}
	if weakens := m.weakenings(v.Number); weakens != nil {
		const format = "version %d was rolled back, and may let in callers who are kept out now, " +
			"so promoting it again needs an admin, or a new proposal: %s"
		return refusal.Forbidden.New(format, v.Number, joinFirst(weakens))
	}
	return nil
}

// weakenings lists the ways in which a version may admit callers whom the enforced version denies.
func (m Manager) weakenings(number int64) []string {
	old, next, err := m.versions.EnforcedAnd(number)
	if err != nil {
		return []string{"the versions cannot be compared, since " + err.Error()}
	}
	closed := sync.OnceValue(m.tables.ClosedLimits)
	return policy.Weakenings(old, next, func(limit string) bool { return closed()[limit] })
}

// joinFirst joins the first ten items into one text, and says if there are more.
func joinFirst(items []string) string {
	const listed = 10
	text := strings.Join(items[:min(len(items), listed)], "; ")
	if len(items) > listed {
		text += "; and more"
	}
	return text
}
