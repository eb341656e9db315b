package denials

import (
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/limit/decision"
)

// Mark records an operator's judgment that a denial should not have happened. It is stored as JSON.
type Mark struct {
	By     string    `json:"by"`
	At     time.Time `json:"at"`
	Reason string    `json:"reason"`
}

// MarkRequest asks to mark a denial as wrong, or with Undo to remove the mark.
type MarkRequest struct {
	Reason string `json:"reason"`
	Undo   bool   `json:"undo,omitempty"`
	// Attributes, if set, must produce the denial's key. Without them, a denial that has no record
	// is marked, but not counted against any tenant.
	Attributes map[string]string `json:"attributes,omitempty"`
}

// markOf returns a denial's mark, or nil.
func markOf(tx *state.Tx, id decision.ID) (mark *Mark) {
	tx.Get(`SELECT mark FROM wrong_denials WHERE id = $1`, []any{id.String()}, db.JSON(&mark))
	return mark
}

// SetMark adds or removes the mark of the denial x, and updates x.Wrong. It reports whether it
// added a mark. A denial that is marked already keeps its first mark.
func SetMark(tx *state.Tx, x *Explained, request MarkRequest) (added bool) {
	id := x.ID.String()
	details := audit.Details{
		"reason":  request.Reason,
		"limit":   x.Limit,
		"key":     db.Storable(x.Key, 500),
		"version": x.PolicyVersion,
	}
	x.Wrong = markOf(tx, x.ID)
	switch {
	case request.Undo && x.Wrong != nil:
		tx.Exec(`DELETE FROM wrong_denials WHERE id = $1`, id)
		tx.Audit("denial_unmarked", "denial "+id, details)
		x.Wrong = nil
	case !request.Undo && x.Wrong == nil:
		x.Wrong = &Mark{By: tx.Actor.Name, At: tx.Now, Reason: request.Reason}
		const insert = `INSERT INTO wrong_denials (id, denied_at, row_key, mark) VALUES ($1, $2, $3, $4)`
		key := fleet.RowKey{Labels: x.Labels(), Region: x.Region}
		tx.Exec(insert, id, x.ID.Time, db.JSON(key), db.JSON(x.Wrong))
		tx.Audit("denial_marked_wrong", "denial "+id, details)
		return true
	}
	return false
}

// MarkedWrong returns the labels of each marked denial that may have been reported between two
// times.
func MarkedWrong(tx *state.Tx, from, to time.Time) []fleet.RowKey {
	const query = `SELECT row_key FROM wrong_denials WHERE denied_at >= $1 AND denied_at < $2`
	return db.ListJSON[fleet.RowKey](tx.Tx, query, from.Add(-reportDelay).UnixMicro(), to.UnixMicro())
}
