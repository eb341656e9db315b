// Package review enforces the rule that someone other than the author reviews each policy version
// and exemption.
package review

import (
	"strings"
	"time"

	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
)

// These are the verdicts that a Review can have.
const (
	Approved = "approved"
	Rejected = "rejected"
)

// Review is the approval or rejection of a version or an exemption. It is stored as JSON.
type Review struct {
	// Verdict is Approved or Rejected.
	Verdict string    `json:"verdict"`
	By      string    `json:"by"`
	At      time.Time `json:"at"`
	Reason  string    `json:"reason,omitempty"`
	// Bypass is true if the reviewer is also the author.
	Bypass bool `json:"bypass,omitempty"`
}

// Request is what a reviewer sends with an approval or a rejection.
type Request struct {
	Reason string `json:"reason,omitempty"`
	// SelfApprove lets an admin review their own work. It needs a Reason.
	SelfApprove bool `json:"self_approve,omitempty"`
}

// New returns the transaction's actor's review of subject, a version or an exemption that author
// wrote. It stores nothing. It refuses a review by the author, unless the author is an admin who
// asks for self-approval and gives a reason.
func New(tx *state.Tx, author, subject, verdict string, request Request) (*Review, error) {
	isAuthor := author == tx.Actor.Name
	switch {
	case request.SelfApprove && tx.Actor.Role != access.Admin:
		return nil, refusal.Forbidden.New("only an admin may self-approve").With(refusal.SelfApproveNeedsAdmin)
	case isAuthor && !request.SelfApprove:
		const format = "%s is the author of %s, so someone else must review it"
		return nil, refusal.Forbidden.New(format, author, subject).With(refusal.OwnWork)
	case request.SelfApprove && strings.TrimSpace(request.Reason) == "":
		return nil, refusal.Invalid.New("self-approval needs a reason").With(refusal.SelfApproveNeedsReason)
	}
	r := &Review{Verdict: verdict, By: tx.Actor.Name, At: tx.Now, Reason: request.Reason, Bypass: isAuthor}
	return r, refusal.CheckOptionalReason(request.Reason)
}

// Audit writes the review to the audit log, with a second entry if it is a self-approval. The kind
// is "version" or "exemption".
func (r *Review) Audit(tx *state.Tx, kind, subject string) {
	tx.Audit(kind+"_"+r.Verdict, subject, audit.Details{"reason": r.Reason, "bypass": r.Bypass})
	if r.Bypass && r.Verdict == Approved {
		tx.Audit("approval_bypassed", subject, audit.Details{"reason": r.Reason})
	}
}
