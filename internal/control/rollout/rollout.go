// Package rollout takes a policy version through its life: proposal, review, shadow, canary,
// enforcement and rollback. Each step has a file. guard.go has a canary's error budget, and
// shadow.go the counts that nodes report while a version is in shadow.
package rollout

import (
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/tables"
	"github.com/weirhq/weir/internal/control/versions"
)

// Manager changes which versions are proposed, rolled out and enforced, within one transaction. If
// a method returns an error, the caller must abort the transaction. It is not safe for concurrent
// use.
type Manager struct {
	tx       *state.Tx
	versions versions.Store
	tables   tables.Store
}

// NewManager returns a Manager that works in tx, to which both stores must belong.
func NewManager(tx *state.Tx, v versions.Store, t tables.Store) Manager { return Manager{tx, v, t} }

// changeVersion runs change on a stored version, and returns the version as it is afterwards.
func (m Manager) changeVersion(number int64, change func(*versions.Version) error) (versions.Version, error) {
	v, err := m.versions.Get(number)
	if err != nil {
		return v, err
	}
	err = change(&v)
	m.versions.PreviewPromotion(&v)
	return v, err
}

// enforce makes a version the enforced version, and clears the rollout.
func enforce(tx *state.Tx, number int64) {
	tx.Exec(`UPDATE standings SET past = $1 WHERE version = $2`, versions.Superseded, tx.Enforced)
	tx.Audit("version_enforced", versions.Subject(number), audit.Details{"replaces": tx.Enforced})
	tx.Enforced = number
	tx.Rollout = nil
	tx.Burned = nil
	tx.Release()
}

// endRollout abandons the rollout, which must exist, and leaves the enforced version in place.
func endRollout(tx *state.Tx, reason string) {
	r := tx.Rollout
	if r.Stage == fleet.Canary {
		markRolledBack(tx, r.Version)
	}
	tx.Audit("rollout_ended", versions.Subject(r.Version), audit.Details{"stage": r.Stage, "reason": reason})
	tx.Rollout = nil
	tx.Release()
}

// ScheduledAt returns the time at which a scheduled version takes effect, or zero if there is none.
func ScheduledAt(tx *state.Tx) time.Time {
	if r := tx.Rollout; r != nil && r.Stage == fleet.Scheduled {
		return r.At
	}
	return time.Time{}
}

// EnforceScheduled enforces the scheduled version, if its time has come.
func EnforceScheduled(tx *state.Tx) {
	if r := tx.Rollout; r != nil && r.Stage == fleet.Scheduled && !tx.Now.Before(r.At) {
		enforce(tx, r.Version)
	}
}
