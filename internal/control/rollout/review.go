package rollout

import (
	"cmp"

	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/review"
	"github.com/weirhq/weir/internal/control/versions"
)

// Review gives a version the verdict review.Approved or review.Rejected, and returns the version. A
// rejection is final, and ends the version's rollout. Repeating a verdict changes nothing.
func (m Manager) Review(number int64, verdict string, request review.Request) (versions.Version, error) {
	return m.changeVersion(number, func(v *versions.Version) error { return m.review(v, verdict, request) })
}

func (m Manager) review(v *versions.Version, verdict string, request review.Request) error {
	tx := m.tx
	subject := versions.Subject(v.Number)
	r, err := review.New(tx, v.Author, subject, verdict, request)
	v.Unchanged = v.Review != nil && v.Review.Verdict == verdict
	switch {
	case err != nil || v.Unchanged:
		return err
	case v.State == versions.Enforced || v.State == versions.Superseded:
		const format = "version %d is %s, so there is nothing to review"
		return refusal.Conflict.New(format, v.Number, v.State).With(refusal.TooLateToReview)
	case verdict == review.Approved:
		if err := checkOpen(v, tx.Enforced); err != nil {
			return err
		}
	}
	tx.Exec(`UPDATE standings SET review = $1 WHERE version = $2`, db.JSON(r), v.Number)
	r.Audit(tx, "version", subject)
	if verdict == review.Rejected && tx.Rollout != nil && tx.Rollout.Version == v.Number {
		endRollout(tx, cmp.Or(request.Reason, "it was rejected"))
	}
	*v, err = m.versions.Get(v.Number)
	return err
}

// checkOpen refuses a rejected version. It also refuses a version that was proposed while a
// different version was enforced, since it would undo a change which its author never saw.
func checkOpen(v *versions.Version, enforced int64) error {
	if v.State == versions.Rejected {
		return refusal.Conflict.New("version %d was rejected by %s; propose a new one", v.Number, v.Review.By)
	}
	if v.Base != enforced {
		const format = "conflict: version %d is based on version %d, and version %d is now enforced"
		return refusal.Conflict.New(format, v.Number, v.Base, enforced).With(refusal.OutdatedVersion)
	}
	return nil
}
