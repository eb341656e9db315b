package versions

import (
	"cmp"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Proposal is a request to store a new version.
type Proposal struct {
	policy.Document
	Reason string `json:"reason"`
	// Owner defaults to the owner that the policy names, and otherwise to the author.
	Owner string `json:"owner,omitempty"`
	// EffectiveAt, if set, is the earliest time at which the version may deny a request.
	EffectiveAt time.Time `json:"effective_at,omitzero"`
	// Base, if set, must be the number of the enforced version.
	Base int64 `json:"base,omitempty"`
	// Acknowledge must name each budget that the version starts afresh.
	Acknowledge []string `json:"acknowledge,omitempty"`
}

// Add stores a proposal, whose document compiles to compiled, as the next version. If the document
// is already enforced, or the proposal repeats an earlier one, as from a CI job that ran twice, Add
// returns the existing version with Unchanged set.
func (s Store) Add(proposal Proposal, compiled *policy.Policy) Version {
	tx := s.tx
	digest := digestOf(proposal.Document)
	effectiveAt := db.Time(&proposal.EffectiveAt)
	const isRepeat = `digest = $1 AND (number = $2 OR base = $2 AND author = $3 AND reason = $4 AND effective_at = $5)
		ORDER BY number`
	for _, v := range s.list(isRepeat, digest, tx.Enforced, tx.Actor.Name, proposal.Reason, effectiveAt) {
		if v.State != Rejected && v.State != RolledBack {
			v.Unchanged = true
			return v
		}
	}

	var number int64
	tx.Get(`SELECT coalesce(max(number), 0) + 1 FROM versions`, nil, &number)
	base, _ := s.Policy(tx.Enforced) // Without a base, every limit counts as new.
	changes := policy.Diff(base, compiled)
	owner := db.StorableName(cmp.Or(strings.TrimSpace(proposal.Owner), compiled.Owner, tx.Actor.Name))
	const insert = `INSERT INTO versions
		(number, base, author, owner, reason, created_at, effective_at, digest, changes, document)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)`
	tx.Exec(insert, number, tx.Enforced, tx.Actor.Name, owner, proposal.Reason,
		db.Time(&tx.Now), effectiveAt, digest, db.JSON(changes), db.JSON(proposal.Document))
	tx.Exec(`INSERT INTO standings (version, review, past) VALUES ($1, 'null', '')`, number)
	tx.Audit("version_proposed", Subject(number), audit.Details{
		"reason":       proposal.Reason,
		"owner":        owner,
		"base":         tx.Enforced,
		"digest":       digest,
		"effective_at": proposal.EffectiveAt,
		"changes":      Summarize(changes),
	})
	v, _ := s.Get(number) // The version was just stored.
	return v
}
