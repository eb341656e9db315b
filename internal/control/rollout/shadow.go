package rollout

import (
	"crypto/rand"
	"fmt"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

// planShadow checks that the version in the rollout r may go into shadow. It then restarts the
// comparison with the enforced version, under a new r.Run, and deletes the earlier counts.
func (m Manager) planShadow(r *fleet.Rollout) (warnings []string, err error) {
	old, next, err := m.versions.EnforcedAnd(r.Version)
	if err != nil {
		return nil, err
	}
	if name := policy.ExposedSecret(old, next); name != "" {
		const format = "version %d does not keep %s secret, " +
			"so a shadow, which needs no approval, would store its values in the clear"
		return nil, refusal.Conflict.New(format, r.Version, policy.Printable(name))
	}
	if !policy.ReadsAlike(old, next) {
		const format = "the versions read requests differently, and forward-auth and middleware go by " +
			"version %d's attributes, jwt and trusted_proxies until this one is enforced"
		warnings = append(warnings, fmt.Sprintf(format, m.tx.Enforced))
	}
	r.Run = rand.Text()
	m.tx.Exec(`DELETE FROM comparisons`)
	return warnings, nil
}

// RecordShadow replaces the counts, from one run of a node, of how the version in shadow differs
// from the enforced version. It ignores nil, and counts from an earlier promotion to shadow.
func RecordShadow(tx *state.Tx, instance string, counts *decision.Comparison) {
	if counts == nil || tx.Rollout == nil || tx.Rollout.Run != counts.Run {
		return
	}
	const upsert = `INSERT INTO comparisons (run, instance, counts) VALUES ($1, $2, $3)
		ON CONFLICT (run, instance) DO UPDATE SET counts = excluded.counts`
	tx.Exec(upsert, counts.Run, instance, db.JSON(counts))
}

// ShadowTotals sums all nodes' counts of how the candidate differed from the enforced version,
// since it was last put in shadow. It returns nil if there is no rollout, or if the rollout has not
// been in shadow.
func ShadowTotals(tx *state.Tx) *decision.Comparison {
	if tx.Rollout == nil || tx.Rollout.Run == "" {
		return nil
	}
	run := tx.Rollout.Run
	totals := &decision.Comparison{Run: run, Limits: []decision.Difference{}, Keys: []decision.Difference{}}
	for _, counts := range db.ListJSON[decision.Comparison](tx.Tx, `SELECT counts FROM comparisons WHERE run = $1`, run) {
		totals.Add(counts)
	}
	return totals
}
