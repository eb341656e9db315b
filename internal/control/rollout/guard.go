package rollout

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/versions"
	"github.com/weirhq/weir/internal/limit/decision"
)

const (
	// minAllowed is how many extra denials every error budget allows, so that a canary's first few
	// requests cannot end it by chance.
	minAllowed = 10
	// BurnWindow is the recent time over which a canary must also keep to its error budget, so that
	// a long good run cannot hide a bad stretch.
	BurnWindow = 10 * time.Minute
	// bucketSeconds is the length of time that one row of the table burns covers.
	bucketSeconds = 60
)

// Burn is how much of its error budget a canary has used, over all nodes.
type Burn struct {
	Requests int64 `json:"requests"`
	// Extra is how many more requests the canary denied than the enforced version would have.
	Extra int64 `json:"extra_denials"`
	// Allowed is how many extra denials the error budget allows, given the number of requests.
	Allowed int64 `json:"allowed_denials"`
}

// Guard reports how much of its error budget a canary has used, in total and recently.
type Guard struct {
	// Whole counts since the canary was last promoted.
	Whole Burn `json:"whole"`
	// Recent counts over the last BurnWindow.
	Recent Burn `json:"recent"`
}

// startGuard sets the error budget of the canary r, or keeps the present budget if the argument is
// nil. Counting restarts from zero, so that a larger canary cannot spend what a smaller one left
// unused.
func startGuard(tx *state.Tx, r *fleet.Rollout, budget *float64) error {
	r.Budget = cmp.Or(budget, r.Budget)
	if r.Budget == nil {
		return nil
	}
	if *r.Budget < 0 || *r.Budget > 100 {
		return refusal.Invalid.New("the error budget must be a percentage from 0 to 100")
	}
	r.Guard = rand.Text()
	r.GuardedSince = tx.Now
	tx.Exec(`DELETE FROM burns`)
	return nil
}

// ReadGuard returns how much of its error budget the canary has used, or nil unless there is a
// canary with an error budget.
func ReadGuard(tx *state.Tx) *Guard {
	r := tx.Rollout
	if r == nil || r.Stage != fleet.Canary || r.Budget == nil {
		return nil
	}
	since := func(start int64) (b Burn) {
		const query = `SELECT CAST(coalesce(sum(requests), 0) AS BIGINT), CAST(coalesce(sum(extra), 0) AS BIGINT)
			FROM burns WHERE run = $1 AND start >= $2`
		tx.Get(query, []any{r.Guard, start}, &b.Requests, &b.Extra)
		b.Extra = max(b.Extra, 0)
		b.Allowed = max(int64(*r.Budget*float64(b.Requests)/100), minAllowed)
		return b
	}
	return &Guard{Whole: since(0), Recent: since(tx.Now.Add(-BurnWindow).Unix())}
}

// RecordBurn adds one node's counts of requests and extra denials to the canary's totals. If the
// error budget is then spent, it rolls the canary back in the same transaction. It ignores the
// counts of an earlier promotion.
func RecordBurn(tx *state.Tx, counts decision.Burn) {
	if r := tx.Rollout; r == nil || r.Guard == "" || r.Guard != counts.Run {
		return
	}
	const upsert = `INSERT INTO burns (run, start, requests, extra) VALUES ($1, $2, $3, $4)
		ON CONFLICT (run, start) DO UPDATE SET
		requests = burns.requests + excluded.requests, extra = burns.extra + excluded.extra`
	bucket := tx.Now.Unix() / bucketSeconds * bucketSeconds
	extra := db.BoundCount(counts.Extra) - db.BoundCount(-counts.Extra) // It may be negative.
	tx.Exec(upsert, counts.Run, bucket, db.BoundCount(counts.Requests), extra)
	guard := ReadGuard(tx)
	if guard == nil {
		return
	}
	for _, burn := range []Burn{guard.Whole, guard.Recent} {
		if burn.Extra > burn.Allowed {
			endBurnedCanary(tx, burn)
			return
		}
	}
}

// endBurnedCanary rolls back a canary that has spent its error budget. The audit log names the
// control plane as the actor, and not the reporting node.
func endBurnedCanary(tx *state.Tx, burn Burn) {
	reporter := tx.Actor
	tx.Actor = access.System
	r := tx.Rollout
	tx.Audit("error_budget_burned", versions.Subject(r.Version), audit.Details{
		"budget":          fmt.Sprint(*r.Budget, "%"),
		"requests":        burn.Requests,
		"extra_denials":   burn.Extra,
		"allowed_denials": burn.Allowed,
	})
	const format = "the canary denied %d more of %d requests than version %d would have, " +
		"and its error budget of %v%% allows %d"
	reason := fmt.Sprintf(format, burn.Extra, burn.Requests, tx.Enforced, *r.Budget, burn.Allowed)
	tx.Burned = &state.Burned{Version: r.Version, At: tx.Now, Reason: reason}
	endRollout(tx, reason)
	tx.Actor = reporter
}
