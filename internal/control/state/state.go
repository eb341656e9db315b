// Package state defines what the control plane's packages share within one transaction: the row
// that holds the current state (Head), the actor, the time, and the way to write an audit entry.
package state

import (
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/db"
)

// Head is the control plane's current state. It is stored as JSON in the only row of the table
// "plane". Every change locks that row first.
type Head struct {
	// Epoch is a random text. When it changes, as after a restore, every node fetches everything.
	Epoch string `json:"epoch"`
	// Revision counts the changes that nodes must hear of.
	Revision int64 `json:"revision"`
	// Released is the last revision that changed anything other than the rows of lookup tables.
	Released int64 `json:"released"`
	// Enforced is the number of the enforced version, or 0 before there is one.
	Enforced int64 `json:"enforced"`
	// Rollout is nil unless a version is in shadow, in canary or scheduled.
	Rollout *fleet.Rollout `json:"rollout,omitempty"`
	Forces  []fleet.Force  `json:"forces,omitempty"`
	Resets  []fleet.Reset  `json:"resets,omitempty"`
	// Burned is the last canary that was rolled back for spending its error budget. The next
	// promotion clears it.
	Burned *Burned `json:"burned,omitempty"`
	// Due is the next time at which a scheduled version starts, or an exemption or a force expires.
	Due time.Time `json:"due,omitzero"`
	// AuditHead is the end of the audit log's chain of hashes.
	AuditHead audit.Head `json:"audit"`
	// LacksRows is the version whose lookup has a file of rows that could not be imported, or 0.
	LacksRows int64 `json:"lacks_rows,omitempty"`
	// Sizes maps each lookup table's name to its number of rows.
	Sizes map[string]int `json:"sizes,omitempty"`
	// Spellings maps each lookup table's name to the format of its stored keys, such as plain or
	// hashed.
	Spellings map[string]string `json:"spellings,omitempty"`
}

// Burned describes a canary that was rolled back automatically, since it had spent its error
// budget. It is stored as a part of Head.
type Burned struct {
	Version int64     `json:"version"`
	At      time.Time `json:"at"`
	Reason  string    `json:"reason"`
}

// Tx is a SQL transaction together with its copy of the Head. A change edits that copy in place,
// and the code that began the transaction stores it. A Tx is not safe for concurrent use.
type Tx struct {
	*db.Tx
	Head
	// Actor is who makes the change. It is zero in a transaction that only reads.
	Actor access.Actor
	// Now is the current time. It stays the same throughout the transaction.
	Now time.Time
	// NextRevision is the revision that this change gets, if nodes must hear of it.
	NextRevision int64
}

// LoadHead reads the Head without a lock, and reports whether the database has one.
func (tx *Tx) LoadHead() bool { return tx.Get(`SELECT head FROM plane`, nil, db.JSON(&tx.Head)) }

// SaveHead writes the Head.
func (tx *Tx) SaveHead() { tx.Exec(`UPDATE plane SET head = $1`, db.JSON(tx.Head)) }

// IsDue reports whether the time of a scheduled version or of an expiry has come, and the database
// does not show its effect yet.
func (tx *Tx) IsDue() bool { return !tx.Due.IsZero() && !tx.Now.Before(tx.Due) }

// Release marks the change as one that alters the versions, the rollout, the exemptions, the forces
// or the resets. After the commit, every node fetches those again.
func (tx *Tx) Release() {
	tx.Revision = tx.NextRevision
	tx.Released = tx.NextRevision
}

// Audit adds an entry by the transaction's actor to the audit log. It leaves out zero details.
func (tx *Tx) Audit(action, subject string, details audit.Details) {
	encoded, err := details.Encode()
	tx.Fail(err)
	entry := audit.Entry{Time: tx.Now, Actor: tx.Actor.Name, Action: action, Subject: subject, Details: encoded}
	audit.Insert(tx.Tx, &tx.AuditHead, entry, "")
}
