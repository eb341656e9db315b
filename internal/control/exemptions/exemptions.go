// Package exemptions stores temporary exemptions, which lift limits for some callers until a set
// time.
//
// exemptions.go has their life from review to expiry, and request.go checks and adds a new one.
package exemptions

import (
	"encoding/json"
	"strconv"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/review"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/limit/policy"
)

// These are the states of an exemption. It is open while it is proposed or active.
const (
	proposed = "proposed"
	rejected = "rejected"
	active   = "active"
	expired  = "expired"
	revoked  = "revoked"
)

// maxOpen is how many exemptions may be proposed or active at once.
const maxOpen = 1000

// Terms say whom an exemption covers and for how long. They are stored as JSON, and never change.
type Terms struct {
	// Match lists the accepted values of each attribute, as in a policy's match.
	Match map[string][]string `json:"match,omitempty"`
	// Limits names the limits to lift. If it is empty, all are lifted.
	Limits  []string  `json:"limits,omitempty"`
	Owner   string    `json:"owner,omitempty"`
	Reason  string    `json:"reason"`
	Expires time.Time `json:"expires,omitzero"`
}

// Exemption is a temporary exemption, with its review and its state.
type Exemption struct {
	ID int64 `json:"id"`
	// State is proposed, rejected, active, expired or revoked.
	State string `json:"state"`
	authoredTerms
	Review *review.Review `json:"review,omitempty"`
	// Uses counts the requests for which the exemption lifted a limit, as far as nodes have
	// reported.
	Uses     int64    `json:"uses"`
	Warnings []string `json:"warnings,omitempty"`
}

// authoredTerms is what the database column "terms" stores as JSON.
type authoredTerms struct {
	Terms
	Author    string    `json:"author"`
	CreatedAt time.Time `json:"created_at"`
}

// grant returns the exemption in the form that nodes enforce.
func (x *Exemption) grant() policy.Grant {
	return policy.Grant{Name: strconv.FormatInt(x.ID, 10), Match: x.Match, Limits: x.Limits, Expires: x.Expires}
}

// subject returns the subject under which the audit log records the exemption.
func (x *Exemption) subject() string { return "exemption " + x.grant().Name }

// list returns stored exemptions. The text where is the SQL that follows WHERE.
func list(tx *state.Tx, where string, args ...any) []Exemption {
	const query = `SELECT id, state, uses, terms, review FROM exemptions WHERE `
	return db.List(tx.Tx, query+where, args, func(x *Exemption) []any {
		return []any{&x.ID, &x.State, &x.Uses, db.JSON(&x.authoredTerms), db.JSON(&x.Review)}
	})
}

func get(tx *state.Tx, id int64) (Exemption, error) {
	found := list(tx, `id = $1`, id)
	if len(found) == 0 {
		return Exemption{}, refusal.NotFound.New("there is no exemption %d", id)
	}
	return found[0], nil
}

// List returns the proposed and active exemptions, newest first. If withEnded is true, the latest
// 1000 that have ended follow.
func List(tx *state.Tx, withEnded bool) []Exemption {
	all := list(tx, `state IN ($1, $2) ORDER BY id DESC`, proposed, active)
	if withEnded {
		ended := list(tx, `state NOT IN ($1, $2) ORDER BY id DESC LIMIT $3`, proposed, active, maxOpen)
		all = append(all, ended...)
	}
	return all
}

// Grants returns the active exemptions in the form that nodes enforce.
func Grants(tx *state.Tx) (grants []policy.Grant) {
	for _, x := range list(tx, `state = $1 ORDER BY id`, active) {
		grants = append(grants, x.grant())
	}
	return grants
}

// Review gives a proposed exemption the verdict review.Approved, which makes it active, or
// review.Rejected, which is final. It returns the exemption.
func Review(tx *state.Tx, id int64, verdict string, request review.Request) (Exemption, error) {
	x, err := get(tx, id)
	if err == nil {
		err = x.review(tx, verdict, request)
	}
	return x, err
}

func (x *Exemption) review(tx *state.Tx, verdict string, request review.Request) (err error) {
	if x.State != proposed {
		return refusal.Conflict.New("%s is %s, so there is nothing to review", x.subject(), x.State)
	}
	x.Review, err = review.New(tx, x.Author, x.subject(), verdict, request)
	if err != nil {
		return err
	}
	x.Review.Audit(tx, "exemption", x.subject())
	if verdict == review.Approved {
		x.setState(tx, active)
	} else {
		x.setState(tx, rejected)
	}
	return nil
}

// Revoke ends a proposed or active exemption, and returns it.
func Revoke(tx *state.Tx, id int64, reason string) (Exemption, error) {
	x, err := get(tx, id)
	if err != nil {
		return x, err
	}
	if x.State != proposed && x.State != active {
		return x, refusal.Conflict.New("%s is already %s", x.subject(), x.State)
	}
	if err := refusal.CheckOptionalReason(reason); err != nil {
		return x, err
	}
	tx.Audit("exemption_revoked", x.subject(), audit.Details{"reason": reason})
	x.setState(tx, revoked)
	return x, nil
}

// setState stores the exemption's new state and its review, and has nodes fetch the change.
func (x *Exemption) setState(tx *state.Tx, next string) {
	x.State = next
	tx.Exec(`UPDATE exemptions SET state = $1, review = $2 WHERE id = $3`, next, db.JSON(x.Review), x.ID)
	tx.Release()
}

// Expire ends the proposed and active exemptions whose time is up.
func Expire(tx *state.Tx) {
	const isOverdue = `state IN ($1, $2) AND expires_at <= $3 ORDER BY id`
	for _, x := range list(tx, isOverdue, proposed, active, db.Time(&tx.Now)) {
		tx.Audit("exemption_expired", x.subject(), audit.Details{"expires": x.Expires, "was": x.State})
		x.setState(tx, expired)
	}
}

// NextExpiry returns the earliest expiry of a proposed or active exemption, or zero if there is
// none.
func NextExpiry(tx *state.Tx) (next time.Time) {
	const query = `SELECT coalesce(min(expires_at), 0) FROM exemptions WHERE state IN ($1, $2)`
	tx.Get(query, []any{proposed, active}, db.Time(&next))
	return next
}

// CountUse adds to an exemption's uses, if a node's event reports the use of a temporary exemption.
// It ignores every other event.
func CountUse(tx *state.Tx, e fleet.Event) {
	var use fleet.ExemptionUse
	if e.Kind != string(event.ExemptionUsed) || json.Unmarshal(e.Details, &use) != nil {
		return
	}
	if use.Temporary && use.Requests > 0 && use.Requests < 1e12 {
		id, _ := strconv.ParseInt(strings.TrimPrefix(e.Subject, "exemption "), 10, 64) // No exemption has the ID 0.
		tx.Exec(`UPDATE exemptions SET uses = uses + $1 WHERE id = $2`, use.Requests, id)
	}
}
