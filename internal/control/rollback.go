package control

import (
	"context"
	"database/sql"
	"strings"
	"sync"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/policy"
)

// RollbackRequest asks for a rollback.
type RollbackRequest struct {
	Reason string `json:"reason,omitempty"`
	// From, if given, must be the version that goes, so that two people on one page roll back once.
	From int64 `json:"from,omitempty"`
}

// Rollback is what one did, or would do.
type Rollback struct {
	// Version is enforced afterwards.
	Version int64 `json:"version"`
	From    int64 `json:"from"`
	// Stage is that of the rollout that ends, or empty if From was enforced.
	Stage fleet.Stage `json:"stage,omitempty"`
	// Changes go from From to Version. There are none if From answered no request.
	Changes []policy.Change `json:"changes"`
	// Weakens says how it may let in callers who are kept out now. It then needs an admin.
	Weakens []string `json:"weakens,omitempty"`
}

// PreviewRollback says what a rollback would do, and changes nothing.
func (p *Plane) PreviewRollback(ctx context.Context) (planned Rollback, err error) {
	if err := p.refuseInFileMode(); err != nil {
		return planned, err
	}
	err = p.read(ctx, func(t *tx) (err error) {
		planned, err = t.planRollback(0)
		return err
	})
	return planned, err
}

// Rollback ends a rollout, or else returns to the version that was enforced before.
func (p *Plane) Rollback(ctx context.Context, actor Actor, r RollbackRequest) (done Rollback, err error) {
	if err := checkText("reason", r.Reason, maxReasonSize); err != nil {
		return done, err
	}
	err = p.changePolicy(ctx, actor, func(t *tx) (err error) {
		done, err = t.planRollback(r.From)
		if err != nil {
			return err
		}
		if t.Rollout != nil {
			t.endRollout(r.Reason)
			return nil
		}
		if done.Weakens != nil && !actor.Role.May(Admin) {
			return forbidden(
				"going back to version %d may let in callers who are kept out now, so it needs an admin: %s. `weir policy rollback --dry-run` shows the diff",
				done.Version,
				listInBrief(done.Weakens),
			)
		}
		t.markRolledBack(t.Enforced)
		t.audit(
			"version_rolled_back",
			versionSubject(t.Enforced),
			details{
				"to":      done.Version,
				"reason":  r.Reason,
				"changes": inBrief(done.Changes),
				"weakens": listInBrief(done.Weakens),
			},
		)
		t.Enforced = done.Version
		t.released()
		return nil
	})
	return done, err
}

// planRollback takes the version that must go, or 0.
func (t *tx) planRollback(from int64) (Rollback, error) {
	planned := Rollback{Version: t.Enforced, From: t.Enforced, Changes: []policy.Change{}}
	if t.Rollout != nil {
		planned.From = t.Rollout.Version
		planned.Stage = t.Rollout.Stage
	}
	if from != 0 && from != planned.From {
		return planned, conflict("a rollback would now take back version %d, not %d", planned.From, from)
	}
	if t.Rollout != nil {
		// Ending a rollout leaves what all other callers already have, so nothing may stand in its way.
		if enforced, candidate, err := t.both(planned.From); err == nil && planned.Stage == fleet.Canary {
			planned.Changes = policy.Diff(candidate, enforced)
		}
		return planned, nil
	}
	var author string
	if !t.get(
		`SELECT number, author FROM versions WHERE number = (SELECT base FROM versions WHERE number = $1)`,
		with(t.Enforced),
		&planned.Version,
		&author,
	) {
		return planned, conflict("no version was enforced before version %d", t.Enforced)
	}
	if author == system.Name {
		return planned, conflict(
			"before version %d there was only the starter policy, which is never rolled back to; correct the file and apply or propose it",
			t.Enforced,
		)
	}
	if enforced, target, err := t.both(planned.Version); err == nil {
		planned.Changes = policy.Diff(enforced, target)
	}
	planned.Weakens = t.weakenings(planned.Version)
	return planned, nil
}

// markRolledBack also withdraws the version's acknowledgements, since they were for the usage of that time.
func (t *tx) markRolledBack(number int64) {
	t.exec(`UPDATE standings SET past = $1, acknowledged = 'null' WHERE version = $2`, rolledBack, number)
}

// checkReturn keeps an old approval from undoing a rollback that shut callers out again.
func (t *tx) checkReturn(v *Version) error {
	isLive := v.Rollout != nil && v.Rollout.Stage != fleet.Shadow
	if isLive || t.actor.Role.May(Admin) ||
		!t.get(`SELECT 1 FROM standings WHERE version = $1 AND past = $2`, with(v.Number, rolledBack), new(int)) {
		return nil
	}
	if weakens := t.weakenings(v.Number); weakens != nil {
		return forbidden(
			"version %d was rolled back, and may let in callers who are kept out now, so promoting it again needs an admin, or a new proposal: %s",
			v.Number,
			listInBrief(weakens),
		)
	}
	return nil
}

// weakenings lists how that version may let in callers whom the enforced one keeps out.
func (t *tx) weakenings(number int64) []string {
	old, next, err := t.both(number)
	if err != nil {
		return []string{"the versions cannot be compared, since " + err.Error()}
	}
	closed := sync.OnceValue(t.closedByRows)
	return policy.Weakenings(old, next, func(limit string) bool { return closed()[limit] })
}

// closedByRows names the enforced version's limits that a row of its lookup sets to zero.
func (t *tx) closedByRows() map[string]bool {
	own, err := t.document(t.Enforced).Compile(policy.Extras{}) // the shared one must be given no rows
	if err != nil {
		return nil
	}
	// Only the quotas matter, and a large table has few different ones.
	quotas := policy.Table{}
	t.each(
		`SELECT cells FROM table_rows WHERE table_name = $1 AND (cells LIKE '%"rate:%' OR cells LIKE '%"concurrency:%')`,
		with(tableOf(own.Lookup)),
		func(rows *sql.Rows) error {
			var cells map[string]string
			err := rows.Scan(asJSON{&cells})
			for column, text := range cells {
				if strings.Contains(column, ":") {
					quotas[own.Lookup.Key(column+" "+text)] = map[string]string{column: text}
				}
			}
			return err
		},
	)
	own.Lookup.SetTable(quotas)
	return own.Lookup.ClosedByRows()
}

// tableOf is where a lookup's rows are stored.
func tableOf(l *policy.Lookup) string {
	if l.File() != "" {
		return fleet.FileTable
	}
	return l.Table
}

func listInBrief(items []string) string {
	const listed = 10
	text := strings.Join(items[:min(len(items), listed)], "; ")
	if len(items) > listed {
		text += "; and more"
	}
	return text
}
