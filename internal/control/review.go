package control

import (
	"cmp"
	"context"
	"strings"
	"time"
)

// Review is a verdict on a version or an exemption.
type Review struct {
	Verdict string    `json:"verdict"`
	By      string    `json:"by"`
	At      time.Time `json:"at"`
	Reason  string    `json:"reason,omitempty"`
	// Bypass says that the author gave it.
	Bypass bool `json:"bypass,omitempty"`
}

// Verdict is what comes with an approval or a rejection.
type Verdict struct {
	Reason      string `json:"reason,omitempty"`
	SelfApprove bool   `json:"self_approve,omitempty"`
}

// newReview holds the rule that it takes two people, or an admin who says why not.
func (t *tx) newReview(author, subject, verdict string, v Verdict) (*Review, error) {
	r := &Review{Verdict: verdict, By: t.actor.Name, At: t.at, Reason: v.Reason, Bypass: author == t.actor.Name}
	switch {
	case v.SelfApprove && t.actor.Role != Admin:
		return nil, forbidden("only an admin may --self-approve")
	case r.Bypass && !v.SelfApprove:
		return nil, forbidden(
			"%s is the author of %s, so someone else must review it; an admin may pass --self-approve with a --reason",
			author,
			subject,
		)
	case v.SelfApprove && strings.TrimSpace(v.Reason) == "":
		return nil, invalid("--self-approve needs a --reason")
	}
	return r, checkText("reason", v.Reason, maxReasonSize)
}

func (t *tx) auditReview(kind, subject string, r *Review) {
	t.audit(kind+"_"+r.Verdict, subject, details{"reason": r.Reason, "bypass": r.Bypass})
	if r.Bypass && r.Verdict == approved {
		t.audit("approval_bypassed", subject, details{"reason": r.Reason})
	}
}

// Approve lets a version be promoted to where it denies.
func (p *Plane) Approve(ctx context.Context, actor Actor, number int64, verdict Verdict) (Version, error) {
	return p.changeVersion(ctx, actor, number, func(t *tx, v *Version) error { return t.review(v, approved, verdict) })
}

// Reject is final, and ends the version's rollout if it has one.
func (p *Plane) Reject(ctx context.Context, actor Actor, number int64, verdict Verdict) (Version, error) {
	return p.changeVersion(ctx, actor, number, func(t *tx, v *Version) error { return t.review(v, rejected, verdict) })
}

func (p *Plane) changeVersion(
	ctx context.Context,
	actor Actor,
	number int64,
	do func(*tx, *Version) error,
) (v Version, err error) {
	err = p.changePolicy(ctx, actor, func(t *tx) (err error) {
		v, err = t.version(number)
		if err != nil {
			return err
		}
		err = do(t, &v)
		t.lookAhead(&v)
		return err
	})
	return v, err
}

func (t *tx) review(v *Version, verdict string, given Verdict) error {
	r, err := t.newReview(v.Author, versionSubject(v.Number), verdict, given)
	v.Unchanged = v.Review != nil && v.Review.Verdict == verdict
	switch {
	case err != nil || v.Unchanged:
		return err
	case v.State == enforced || v.State == superseded:
		return conflict(
			"version %d is %s, so there is nothing to review; `weir policy rollback` takes a version back",
			v.Number,
			v.State,
		)
	case verdict == approved:
		if err := t.checkOpen(v); err != nil {
			return err
		}
	}
	t.exec(`UPDATE standings SET review = $1 WHERE version = $2`, asJSON{r}, v.Number)
	t.auditReview("version", versionSubject(v.Number), r)
	if verdict == rejected && t.Rollout != nil && t.Rollout.Version == v.Number {
		t.endRollout(cmp.Or(given.Reason, "it was rejected"))
	}
	*v, err = t.version(v.Number)
	return err
}

// checkOpen keeps a version from undoing one that its author never saw.
func (t *tx) checkOpen(v *Version) error {
	if v.State == rejected {
		return conflict("version %d was rejected by %s; propose a new one", v.Number, v.Review.By)
	}
	if v.Base != t.Enforced {
		return conflict(
			"conflict: version %d is based on version %d, and version %d is now enforced; make the change on that one (`weir policy show`), and propose it again",
			v.Number,
			v.Base,
			t.Enforced,
		)
	}
	return nil
}
