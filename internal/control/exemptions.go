package control

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/agnivade/levenshtein"

	"github.com/weirhq/weir/internal/limit/policy"
)

// States of an exemption, besides proposed and rejected.
const (
	active  = "active"
	expired = "expired"
	revoked = "revoked"
)

const (
	maxOpenExemptions = 1000
	maxExemptionSize  = 16 << 10
)

// Terms are an exemption's, and never change.
type Terms struct {
	Match map[string][]string `json:"match,omitempty"`
	// Limits is empty to lift them all.
	Limits  []string  `json:"limits,omitempty"`
	Owner   string    `json:"owner,omitempty"`
	Reason  string    `json:"reason"`
	Expires time.Time `json:"expires,omitzero"`
}

// ExemptionRequest has an expiry, or how many seconds from now that is.
type ExemptionRequest struct {
	Terms
	Seconds     int64 `json:"seconds,omitempty"`
	SelfApprove bool  `json:"self_approve,omitempty"`
}

// Exemption is a temporary one.
type Exemption struct {
	ID    int64  `json:"id"`
	State string `json:"state"`
	authoredTerms
	Review *Review `json:"review,omitempty"`
	// Uses counts the requests that it lifted a limit for, as far as nodes have reported.
	Uses     int64    `json:"uses"`
	Warnings []string `json:"warnings,omitempty"`
}

type authoredTerms struct {
	Terms
	Author    string    `json:"author"`
	CreatedAt time.Time `json:"created_at"`
}

func (x *Exemption) grant() policy.Grant {
	return policy.Grant{Name: strconv.FormatInt(x.ID, 10), Match: x.Match, Limits: x.Limits, Expires: x.Expires}
}

func (x *Exemption) subject() string { return "exemption " + x.grant().Name }

// exemptions takes what follows WHERE.
func (t *tx) exemptions(where string, args ...any) []Exemption {
	return list(
		t,
		`SELECT id, state, uses, terms, review FROM exemptions WHERE `+where,
		args,
		func(x *Exemption) []any {
			return with(&x.ID, &x.State, &x.Uses, asJSON{&x.authoredTerms}, asJSON{&x.Review})
		},
	)
}

func (t *tx) grants() (grants []policy.Grant) {
	for _, x := range t.exemptions(`state = $1 ORDER BY id`, active) {
		grants = append(grants, x.grant())
	}
	return grants
}

// Exemptions lists those that are open, and with ended the latest others too.
func (p *Plane) Exemptions(ctx context.Context, ended bool) (all []Exemption, err error) {
	err = p.read(ctx, func(t *tx) error {
		all = t.exemptions(`state IN ($1, $2) ORDER BY id DESC`, proposed, active)
		if ended {
			all = append(
				all,
				t.exemptions(`state NOT IN ($1, $2) ORDER BY id DESC LIMIT $3`, proposed, active, maxOpenExemptions)...)
		}
		return nil
	})
	return all, err
}

// Exempt asks for an exemption, which lifts nothing until it is approved.
func (p *Plane) Exempt(ctx context.Context, actor Actor, r ExemptionRequest) (x Exemption, err error) {
	if err := cmp.Or(checkReason(r.Reason), checkText("owner", r.Owner, maxNameSize)); err != nil {
		return x, err
	}
	err = p.change(ctx, actor, func(t *tx) error {
		x = Exemption{State: proposed, authoredTerms: authoredTerms{r.Terms, actor.Name, t.at}}
		var open int
		t.get(
			`SELECT coalesce(max(id), 0) + 1, count(CASE WHEN state IN ($1, $2) THEN 1 END) FROM exemptions`,
			with(proposed, active),
			&x.ID,
			&open,
		)
		if open >= maxOpenExemptions {
			return conflict("%d exemptions are open; revoke some, or give those callers rows in a table", open)
		}
		if err := cmp.Or(t.setExpiry(&x, r.Seconds), t.checkTerms(&x)); err != nil {
			return err
		}
		x.Owner = cmp.Or(strings.TrimSpace(x.Owner), actor.Name)
		t.exec(
			`INSERT INTO exemptions (id, state, expires_at, uses, terms, review) VALUES ($1, $2, $3, 0, $4, 'null')`,
			x.ID,
			x.State,
			asTime{&x.Expires},
			asJSON{x.authoredTerms},
		)
		t.audit(
			"exemption_proposed",
			x.subject(),
			details{"match": x.Match, "limits": x.Limits, "owner": x.Owner, "reason": x.Reason, "expires": x.Expires},
		)
		t.Due = t.nextDue()
		if r.SelfApprove {
			return t.reviewExemption(&x, approved, Verdict{Reason: r.Reason, SelfApprove: true})
		}
		return nil
	})
	return x, err
}

func (t *tx) setExpiry(x *Exemption, seconds int64) error {
	longest := t.options.MaxExemption
	if x.Expires.IsZero() == (seconds == 0) {
		return invalid("an exemption needs one expiry: how long it lasts (--for), or when it ends (--expires)")
	}
	if seconds != 0 {
		x.Expires = t.at.Add(time.Duration(max(min(seconds, int64(longest/time.Second)+1), -1)) * time.Second)
	}
	x.Expires = x.Expires.UTC().Truncate(time.Microsecond)
	if !x.Expires.After(t.at) {
		return invalid("the expiry has passed")
	}
	if x.Expires.After(t.at.Add(longest)) {
		return invalid("an exemption lasts at most %s (the control plane's --max-exemption)", policy.SpanWords(longest))
	}
	return nil
}

// checkTerms holds them to the rules of an exemption in the policy, and hides their secrets.
func (t *tx) checkTerms(x *Exemption) error {
	if len(toJSON(x.Terms)) > maxExemptionSize {
		return invalid("the exemption is larger than 16 KiB")
	}
	bare, err := t.policy(t.Enforced)
	if err != nil {
		return err
	}
	x.Warnings, err = checkMatch(bare, x.Match)
	if err != nil {
		return err
	}
	p, err := t.document(t.Enforced).Compile(policy.Extras{Grants: []policy.Grant{x.grant()}})
	if err != nil {
		return err
	}
	if p.Voided != nil {
		_, why, _ := strings.Cut(p.Voided[0].Error(), ": ")
		return invalid("%s", why)
	}
	for name, values := range x.Match {
		for i, value := range values {
			if p.IsSecret(name) && value != "*" {
				values[i] = p.Spell(name, value)
			}
		}
	}
	return nil
}

// checkMatch refuses a slip in a name, under which a secret would be stored in the clear.
func checkMatch(p *policy.Policy, match map[string][]string) (warnings []string, err error) {
	for _, name := range slices.Sorted(maps.Keys(match)) {
		isSlip := func(known string) bool {
			return levenshtein.ComputeDistance(
				strings.ToLower(name[:min(len(name), maxNameSize)]),
				strings.ToLower(known),
			) <= min(
				len(known)/3,
				2,
			)
		}
		if i := slices.IndexFunc(p.Attributes(), isSlip); i >= 0 && !p.Reads(name) {
			return nil, invalid("the policy has no attribute %.64q; did you mean %q?", name, p.Attributes()[i])
		} else if !p.Reads(name) {
			warnings = append(
				warnings,
				fmt.Sprintf("the policy does not use %.64q, so check that requests have it", name),
			)
		}
		if slices.Contains(match[name], "") {
			return nil, invalid("a value of %.64q is empty", name)
		}
		if slices.ContainsFunc(match[name], func(value string) bool { return strings.Contains(value, ",") }) {
			warnings = append(
				warnings,
				fmt.Sprintf(
					"a value of %.64q has a comma, which is a part of it; give the name again for another value",
					name,
				),
			)
		}
	}
	return warnings, nil
}

func (p *Plane) changeExemption(
	ctx context.Context,
	actor Actor,
	id int64,
	do func(*tx, *Exemption) error,
) (x Exemption, err error) {
	err = p.change(ctx, actor, func(t *tx) error {
		found := t.exemptions(`id = $1`, id)
		if len(found) == 0 {
			return refusal(http.StatusNotFound, "there is no exemption %d", id)
		}
		x = found[0]
		return do(t, &x)
	})
	return x, err
}

// ApproveExemption puts one in force.
func (p *Plane) ApproveExemption(ctx context.Context, actor Actor, id int64, v Verdict) (Exemption, error) {
	return p.changeExemption(
		ctx,
		actor,
		id,
		func(t *tx, x *Exemption) error { return t.reviewExemption(x, approved, v) },
	)
}

// RejectExemption is final.
func (p *Plane) RejectExemption(ctx context.Context, actor Actor, id int64, v Verdict) (Exemption, error) {
	return p.changeExemption(
		ctx,
		actor,
		id,
		func(t *tx, x *Exemption) error { return t.reviewExemption(x, rejected, v) },
	)
}

func (t *tx) reviewExemption(x *Exemption, verdict string, v Verdict) (err error) {
	if x.State != proposed {
		return conflict("%s is %s, so there is nothing to review", x.subject(), x.State)
	}
	x.Review, err = t.newReview(x.Author, x.subject(), verdict, v)
	if err != nil {
		return err
	}
	t.auditReview("exemption", x.subject(), x.Review)
	t.setState(x, map[string]string{approved: active, rejected: rejected}[verdict])
	return nil
}

// RevokeExemption ends one at once, and needs no approval.
func (p *Plane) RevokeExemption(ctx context.Context, actor Actor, id int64, v Verdict) (Exemption, error) {
	return p.changeExemption(ctx, actor, id, func(t *tx, x *Exemption) error {
		if x.State != proposed && x.State != active {
			return conflict("%s is already %s", x.subject(), x.State)
		}
		if err := checkText("reason", v.Reason, maxReasonSize); err != nil {
			return err
		}
		t.audit("exemption_revoked", x.subject(), details{"reason": v.Reason})
		t.setState(x, revoked)
		return nil
	})
}

func (t *tx) setState(x *Exemption, state string) {
	x.State = state
	t.exec(`UPDATE exemptions SET state = $1, review = $2 WHERE id = $3`, state, asJSON{x.Review}, x.ID)
	t.released()
}

func (t *tx) expireExemptions() {
	for _, x := range t.exemptions(`state IN ($1, $2) AND expires_at <= $3 ORDER BY id`, proposed, active, asTime{&t.at}) {
		t.audit("exemption_expired", x.subject(), details{"expires": x.Expires, "was": x.State})
		t.setState(&x, expired)
	}
}
