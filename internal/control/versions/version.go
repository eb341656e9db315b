// Package versions stores the numbered versions of the policy, and reads and compares them. Package
// rollout decides which version runs.
//
// version.go has the data type, store.go the queries, propose.go the storing of a new version,
// compare.go diffs and checks, and basemark.go the comment that says which version a file came
// from.
package versions

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/review"
	"github.com/weirhq/weir/internal/limit/policy"
)

// These are the states of a version. A version that is being rolled out has its fleet.Stage
// instead.
const (
	Proposed = "proposed"
	Approved = review.Approved
	Rejected = review.Rejected
	Enforced = "enforced"
	// Superseded means that the version was enforced until a later version replaced it.
	Superseded = "superseded"
	// RolledBack means that the version was enforced or in canary, and was taken back.
	RolledBack = "rolled_back"
	// Outdated means that the version's base is no longer the enforced version.
	Outdated = "outdated"
)

// Version is an immutable policy, together with its review and its state.
type Version struct {
	Number int64  `json:"version"`
	State  string `json:"state"`
	// Base is the version that was enforced when this version was proposed. This version can be
	// promoted only while Base is enforced.
	Base      int64     `json:"base"`
	Author    string    `json:"author"`
	Owner     string    `json:"owner"`
	Reason    string    `json:"reason"`
	CreatedAt time.Time `json:"created_at"`
	// EffectiveAt, if set, is the earliest time at which the version may deny a request.
	EffectiveAt time.Time `json:"effective_at,omitzero"`
	// Digest is the SHA-256 of the document.
	Digest string         `json:"digest"`
	Review *review.Review `json:"review,omitempty"`
	// Changes lists the differences from the version Base to this version.
	Changes []policy.Change `json:"changes"`
	// Acknowledged names the budgets that the version is allowed to start afresh.
	Acknowledged []string `json:"acknowledged,omitempty"`
	// Unacknowledged lists the budgets whose usage this version would reset, and which a promotion
	// must still acknowledge. It is not set in lists of versions.
	Unacknowledged []policy.BudgetReset `json:"unacknowledged,omitempty"`
	// Rollout is set while the version is being rolled out.
	Rollout *fleet.Rollout `json:"rollout,omitempty"`
	// Document is set only by Store.Show.
	*policy.Document
	// Unchanged is true if the call that returned this version had nothing to do, such as a
	// repeated proposal.
	Unchanged bool     `json:"unchanged,omitempty"`
	Warnings  []string `json:"warnings,omitempty"`
	// WarningHints maps a warning's text to its hint, for the warnings that have a hint.
	WarningHints map[string]refusal.Hint `json:"-"`
}

// Subject returns the subject under which the audit log records a version.
func Subject(number int64) string { return fmt.Sprint("version ", number) }

// ParseSubject is the inverse of Subject. It returns 0 for a subject that is not a version.
func ParseSubject(subject string) int64 {
	number, _ := strconv.ParseInt(strings.TrimPrefix(subject, "version "), 10, 64)
	return number
}

func digestOf(d policy.Document) string {
	sum := sha256.Sum256([]byte(db.ToJSON(d)))
	return hex.EncodeToString(sum[:])
}

// Compile compiles a document that is to be stored, and replaces the secret values in *d by their
// hashes. It returns a refusal if the document is not valid.
func Compile(d *policy.Document) (*policy.Policy, error) {
	p, err := d.Compile(policy.Extras{})
	if err == nil {
		*d, err = p.HideSecrets(*d)
	}
	return p, refusal.IfInvalidPolicy(err)
}

// Unacknowledged returns the budgets whose names are not among the acknowledged names.
func Unacknowledged(budgets []policy.BudgetReset, acknowledged []string) []policy.BudgetReset {
	isAcknowledged := func(a policy.BudgetReset) bool { return slices.Contains(acknowledged, a.Limit) }
	return slices.DeleteFunc(slices.Clone(budgets), isAcknowledged)
}

// Summarize describes the first changes in words, and counts the rest, to keep an audit entry
// small.
func Summarize(changes []policy.Change) (lines []string) {
	const listed = 20
	for _, c := range changes[:min(len(changes), listed)] {
		lines = append(lines, db.Storable(c.String(), 500))
	}
	if len(changes) > listed {
		lines = append(lines, fmt.Sprintf("and %d more", len(changes)-listed))
	}
	return lines
}
