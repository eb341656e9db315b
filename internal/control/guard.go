package control

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/engine"
)

const (
	// leastAllowance is how many extra denials any budget allows, so that a canary's first requests cannot end it by chance.
	leastAllowance = 10
	// burnWindow keeps a long good run from hiding a bad hour. Counts are kept by burnSpan, in seconds.
	burnWindow = 10 * time.Minute
	burnSpan   = 60
)

// Burn is a guarded canary's count, over all nodes, and how many extra denials its budget allows for that.
type Burn struct {
	Requests int64 `json:"requests"`
	Extra    int64 `json:"extra_denials"`
	Allowed  int64 `json:"allowed_denials"`
}

// Guard is how a canary stands against its budget: since it was last promoted, and over the last minutes.
type Guard struct {
	Whole  Burn `json:"whole"`
	Recent Burn `json:"recent"`
}

// Burned is a canary that was rolled back by itself. It is stored data.
type Burned struct {
	Version int64     `json:"version"`
	At      time.Time `json:"at"`
	Reason  string    `json:"reason"`
}

// planGuard starts the count afresh, since what a small canary has saved must not pay for a larger one.
func (t *tx) planGuard(r *fleet.Rollout, budget *float64) error {
	r.Budget = cmp.Or(budget, r.Budget)
	if r.Budget == nil {
		return nil
	}
	if *r.Budget < 0 || *r.Budget > 100 {
		return invalid("the error budget must be a percentage from 0 to 100")
	}
	r.Guard = rand.Text()
	r.GuardedSince = t.at
	t.exec(`DELETE FROM burns`)
	return nil
}

// guard is nil unless a canary has a budget.
func (t *tx) guard() *Guard {
	r := t.Rollout
	if r == nil || r.Stage != fleet.Canary || r.Budget == nil {
		return nil
	}
	since := func(start int64) (b Burn) {
		t.get(
			`SELECT CAST(coalesce(sum(requests), 0) AS BIGINT), CAST(coalesce(sum(extra), 0) AS BIGINT) FROM burns WHERE run = $1 AND start >= $2`,
			with(r.Guard, start),
			&b.Requests,
			&b.Extra,
		)
		b.Extra, b.Allowed = max(b.Extra, 0), max(int64(*r.Budget*float64(b.Requests)/100), leastAllowance)
		return b
	}
	return &Guard{since(0), since(t.at.Add(-burnWindow).Unix())}
}

// takeBurn rolls the canary back in the same transaction as the report that shows its budget spent.
func (t *tx) takeBurn(b engine.Burn) {
	r := t.Rollout
	if r == nil || r.Guard == "" || r.Guard != b.Run {
		return
	}
	t.exec(
		`INSERT INTO burns (run, start, requests, extra) VALUES ($1, $2, $3, $4) ON CONFLICT (run, start) DO UPDATE SET
		requests = burns.requests + excluded.requests, extra = burns.extra + excluded.extra`,
		b.Run,
		t.at.Unix()/burnSpan*burnSpan,
		plausible(b.Requests),
		plausible(b.Extra)-plausible(-b.Extra),
	)
	g := t.guard()
	if g == nil {
		return
	}
	for _, burn := range []Burn{g.Whole, g.Recent} {
		if burn.Extra > burn.Allowed {
			reporter := t.actor
			t.actor = system
			t.audit(
				"error_budget_burned",
				versionSubject(r.Version),
				details{
					"budget":          fmt.Sprint(*r.Budget, "%"),
					"requests":        burn.Requests,
					"extra_denials":   burn.Extra,
					"allowed_denials": burn.Allowed,
				},
			)
			t.Burned = &Burned{
				r.Version,
				t.at,
				fmt.Sprintf(
					"the canary denied %d more of %d requests than version %d would have, and its error budget of %v%% allows %d",
					burn.Extra,
					burn.Requests,
					t.Enforced,
					*r.Budget,
					burn.Allowed,
				),
			}
			t.endRollout(t.Burned.Reason)
			t.actor = reporter
			return
		}
	}
}
