package denials

import (
	"slices"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/nodes"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Explained is what is known of one denial, from its record or else from its ID.
type Explained struct {
	fleet.Denial
	// Like is set if the denial shares a record with similar denials. It is then the ID of the
	// denial from which the record's attributes and numbers were taken.
	Like decision.ID `json:"like,omitzero"`
	// FromID is true if there is no record, so that the explanation comes from the ID alone. The
	// denial then has no numbers, and no key until Store.Confirm matches guessed attributes to it.
	FromID bool `json:"from_id,omitempty"`
	// KeyedBy names the attributes that make up the key. It is set only if FromID is.
	KeyedBy []string `json:"keyed_by,omitempty"`
	// Confirmation is set if an operator's guessed attributes were checked against the denial's
	// key.
	Confirmation *Confirmation `json:"confirmation,omitempty"`
	// Wrong is set if someone has marked the denial as wrong.
	Wrong *Mark `json:"marked_wrong,omitempty"`
}

// Explain looks up the denial with the given ID. If its record may still be on the way, Explain
// returns false, and the caller should try again in a new transaction, with the same time askedAt.
// Once no record is expected, it explains the denial from its ID, or returns a refusal. The
// duration history is how long the control plane keeps what nodes report.
func (s Store) Explain(id decision.ID, askedAt time.Time, history time.Duration) (x Explained, found bool, err error) {
	stamp := s.readStamp(id)
	x, found = findRecord(s.tx, id, stamp)
	if !found {
		if mayStillArrive(s.tx, id, stamp != nil, askedAt) {
			return x, false, nil
		}
		if stamp == nil {
			return x, false, notOnRecord(id, s.tx.Now, history)
		}
		x = s.explainFromStamp(id, stamp)
	}
	x.Wrong = markOf(s.tx, id)
	return x, true, nil
}

// mayStillArrive reports whether it is worth waiting for a denial's record. That is so for a recent
// denial, until each node that is still reporting has sent a report since askedAt.
func mayStillArrive(tx *state.Tx, id decision.ID, hasStamp bool, askedAt time.Time) bool {
	// An ID's time is from the store's clock, which may be off. Allow less for that error if the ID
	// alone can explain the denial (hasStamp).
	age := tx.Now.Sub(id.Instant())
	isOld := age.Abs() > nodes.ClockSlack || hasStamp && age > 2*fleet.ReportEvery
	if isOld || time.Since(askedAt) > reportDelay {
		return false
	}
	return slices.ContainsFunc(nodes.List(tx), func(n nodes.Status) bool {
		return !n.IsSilent(tx.Now) && tx.Now.Sub(n.SeenAt) > time.Since(askedAt)-time.Second
	})
}

// notOnRecord returns the refusal for an ID of which nothing is known, with the likely causes.
func notOnRecord(id decision.ID, now time.Time, history time.Duration) error {
	at := id.Instant().Format(time.RFC3339)
	kept := history
	if !id.Stamp.IsPresent {
		kept = min(history, maxAge)
	}
	if now.Sub(id.Instant()) > kept {
		const format = "that decision was made at %s, and denials are kept for %s"
		return refusal.NotFound.New(format, at, policy.SpanWords(kept))
	}
	if id.Stamp.IsPresent {
		const format = "no denial with that id, from %s, is known here: " +
			"the id is mistyped, or its node has not reported to this control plane"
		return refusal.NotFound.New(format, at).With(refusal.UnknownDenial)
	}
	const format = "no denial with that id, from %s, is on record: the request was admitted, " +
		"or its node does not report to this control plane, " +
		"or runs an earlier release and had more denials than are kept"
	return refusal.NotFound.New(format, at).With(refusal.UnknownDenial)
}

// findRecord returns the denial's own record, or else a record that it shares with similar denials.
// stamp is what was decoded from the ID, and may be nil.
func findRecord(tx *state.Tx, id decision.ID, stamp *decodedStamp) (x Explained, found bool) {
	at := id.Instant()
	covers := func(r *fleet.Denial) bool {
		if r.Alike <= 0 || at.Before(r.First) || at.After(r.Last) {
			return false
		}
		if stamp != nil {
			return stamp.Alike(id, r.ID)
		}
		return r.ID.Stamp == id.Stamp && r.ID.Cause == id.Cause
	}
	const query = `SELECT records FROM denials WHERE node = $1 AND last_at >= $2 AND first_at <= $2`
	for _, records := range db.ListJSON[[]fleet.Denial](tx.Tx, query, int64(id.Node), id.Time) {
		for _, r := range records {
			if r.ID == id {
				x = Explained{Denial: r}
				found = true
			} else if !found && covers(&r) {
				x = Explained{Denial: r, Like: r.ID}
				x.ID = id
				x.Time = at
				found = true
			}
		}
	}
	return x, found
}
