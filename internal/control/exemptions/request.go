package exemptions

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/agnivade/levenshtein"

	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/review"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/versions"
	"github.com/weirhq/weir/internal/limit/policy"
)

// maxTermsSize bounds an exemption's terms, in bytes of JSON.
const maxTermsSize = 16 << 10

// Request asks for an exemption. It must have either Expires or Seconds.
type Request struct {
	Terms
	// Seconds is how long the exemption lasts, from now.
	Seconds int64 `json:"seconds,omitempty"`
	// SelfApprove lets an admin make the exemption active at once.
	SelfApprove bool `json:"self_approve,omitempty"`
}

// Check refuses a request whose reason or owner cannot be stored. It needs no database.
func (r Request) Check() error {
	return cmp.Or(refusal.CheckReason(r.Reason), refusal.CheckOwner(r.Owner))
}

// Add stores and returns the exemption for a request that has passed Request.Check. It refuses
// terms that the enforced policy could not use, or that last for more than longest.
func Add(tx *state.Tx, stored versions.Store, r Request, longest time.Duration) (Exemption, error) {
	x := Exemption{State: proposed, authoredTerms: authoredTerms{r.Terms, tx.Actor.Name, tx.Now}}
	const count = `SELECT coalesce(max(id), 0) + 1, count(CASE WHEN state IN ($1, $2) THEN 1 END) FROM exemptions`
	var open int
	tx.Get(count, []any{proposed, active}, &x.ID, &open)
	if open >= maxOpen {
		const format = "%d exemptions are open; revoke some, or give those callers rows in a table"
		return x, refusal.Conflict.New(format, open)
	}
	if err := x.setExpiry(tx.Now, r.Seconds, longest); err != nil {
		return x, err
	}
	if err := x.checkTerms(stored, tx.Enforced); err != nil {
		return x, err
	}
	x.Owner = cmp.Or(strings.TrimSpace(x.Owner), tx.Actor.Name)
	const insert = `INSERT INTO exemptions (id, state, expires_at, uses, terms, review)
		VALUES ($1, $2, $3, 0, $4, 'null')`
	tx.Exec(insert, x.ID, x.State, db.Time(&x.Expires), db.JSON(x.authoredTerms))
	tx.Audit("exemption_proposed", x.subject(), audit.Details{
		"match":   x.Match,
		"limits":  x.Limits,
		"owner":   x.Owner,
		"reason":  x.Reason,
		"expires": x.Expires,
	})
	if !r.SelfApprove {
		return x, nil
	}
	err := x.review(tx, review.Approved, review.Request{Reason: r.Reason, SelfApprove: true})
	return x, err
}

// setExpiry sets x.Expires from seconds, unless that is 0, and checks that the expiry is in range.
func (x *Exemption) setExpiry(now time.Time, seconds int64, longest time.Duration) error {
	if x.Expires.IsZero() == (seconds == 0) {
		return refusal.Invalid.New("an exemption needs one expiry").With(refusal.NeedsOneExpiry)
	}
	if seconds != 0 {
		// Clamping to just outside the allowed range avoids an overflow, and still fails below.
		seconds = max(min(seconds, int64(longest/time.Second)+1), -1)
		x.Expires = now.Add(time.Duration(seconds) * time.Second)
	}
	x.Expires = x.Expires.UTC().Truncate(time.Microsecond)
	if !x.Expires.After(now) {
		return refusal.Invalid.New("the expiry has passed")
	}
	if x.Expires.After(now.Add(longest)) {
		const format = "an exemption lasts at most %s"
		return refusal.Invalid.New(format, policy.SpanWords(longest)).With(refusal.ExemptionTooLong)
	}
	return nil
}

// checkTerms holds the terms to the same rules as an exemption in the enforced policy. It also sets
// x.Warnings, and replaces the secret values in x.Match by their hashes.
func (x *Exemption) checkTerms(stored versions.Store, enforced int64) error {
	if len(db.ToJSON(x.Terms)) > maxTermsSize {
		return refusal.Invalid.New("the exemption is larger than 16 KiB")
	}
	bare, err := stored.Policy(enforced)
	if err != nil {
		return err
	}
	x.Warnings, err = checkMatch(bare, x.Match)
	if err != nil {
		return err
	}
	p, err := stored.Document(enforced).Compile(policy.Extras{Grants: []policy.Grant{x.grant()}})
	if err != nil {
		return err
	}
	if p.Voided != nil {
		_, why, _ := strings.Cut(p.Voided[0].Error(), ": ")
		return refusal.Invalid.New("%s", why)
	}
	for name, values := range x.Match {
		for i, value := range values {
			if p.IsSecret(name) && value != "*" {
				values[i] = p.Normalize(name, value)
			}
		}
	}
	return nil
}

// checkMatch refuses an empty value, and a likely typo in an attribute's name. Under a misspelled
// name, a secret would be stored in the clear.
func checkMatch(p *policy.Policy, match map[string][]string) (warnings []string, err error) {
	for _, name := range slices.Sorted(maps.Keys(match)) {
		if !p.Reads(name) {
			for _, known := range p.Attributes() {
				if isTypo(name, known) {
					return nil, refusal.Invalid.New("the policy has no attribute %.64q; did you mean %q?", name, known)
				}
			}
			const format = "the policy does not use %.64q, so check that requests have it"
			warnings = append(warnings, fmt.Sprintf(format, name))
		}
		if slices.Contains(match[name], "") {
			return nil, refusal.Invalid.New("a value of %.64q is empty", name)
		}
		if slices.ContainsFunc(match[name], func(value string) bool { return strings.Contains(value, ",") }) {
			const format = "a value of %.64q has a comma, which is a part of it; give the name again for another value"
			warnings = append(warnings, fmt.Sprintf(format, name))
		}
	}
	return warnings, nil
}

// isTypo reports whether name differs from known only by case, or by a character or two.
func isTypo(name, known string) bool {
	name = name[:min(len(name), refusal.MaxNameSize)]
	distance := levenshtein.ComputeDistance(strings.ToLower(name), strings.ToLower(known))
	return distance <= min(len(known)/3, 2)
}
