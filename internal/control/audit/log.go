package audit

import (
	"database/sql"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/control/db"
)

// Details are the facts that go with an entry, by name.
type Details map[string]any

// Encode returns the details as JSON. It first deletes the zero values from d.
func (d Details) Encode() (json.RawMessage, error) {
	maps.DeleteFunc(d, func(_ string, value any) bool { return reflect.ValueOf(value).IsZero() })
	return json.Marshal(d)
}

// Insert stores e as the entry after head, and advances head. The eventID identifies an event that
// a node reported, and is empty for the control plane's own entries.
func Insert(tx *db.Tx, head *Head, e Entry, eventID string) {
	const insert = `INSERT INTO audit (seq, at, actor, action, subject, node, details, hash, event_id)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)`
	head.Append(&e)
	event := sql.NullString{String: eventID, Valid: eventID != ""}
	tx.Exec(insert, e.Seq, e.Time.UnixMicro(), e.Actor, e.Action, e.Subject, e.Node, string(e.Details), e.Hash, event)
}

// HasEvent reports whether the log already has the node's event with the given ID.
func HasEvent(tx *db.Tx, eventID string) bool {
	return tx.Exists(`SELECT 1 FROM audit WHERE event_id = $1`, eventID)
}

// Filter selects entries. A zero field matches every entry, except for Most.
type Filter struct {
	// Actor, Subject and Node must match exactly.
	Actor, Subject, Node string
	// Action matches the entries whose action contains it.
	Action string
	// Since is inclusive, and Until is exclusive.
	Since, Until time.Time
	// After matches the entries with a higher Seq.
	After int64
	// Latest selects the newest of the matching entries, in place of the oldest.
	Latest bool
	// Most is the greatest number of entries to return.
	Most int
}

// Page is a selection of entries, oldest first, with the head of the whole log.
type Page struct {
	Entries []Entry `json:"entries"`
	Head    Head    `json:"head"`
}

// List returns the entries that f selects, oldest first.
func List(tx *db.Tx, f Filter) []Entry {
	where := "seq > $2"
	args := []any{f.Most, f.After}
	and := func(isGiven bool, condition string, arg any) {
		if isGiven {
			args = append(args, arg)
			where += fmt.Sprintf(" AND "+condition, len(args))
		}
	}
	and(f.Actor != "", "actor = $%d", db.StorableName(f.Actor))
	and(f.Subject != "", "subject = $%d", db.StorableName(f.Subject))
	and(f.Node != "", "node = $%d", db.StorableName(f.Node))
	and(f.Action != "", "replace(action, $%d, '') <> action", db.StorableName(strings.ToLower(f.Action)))
	and(!f.Since.IsZero(), "at >= $%d", f.Since.UnixMicro())
	and(!f.Until.IsZero(), "at < $%d", f.Until.UnixMicro())
	order := "ASC"
	if f.Latest {
		order = "DESC"
	}
	query := `SELECT seq, at, actor, action, subject, node, details, hash FROM audit
		WHERE ` + where + ` ORDER BY seq ` + order + ` LIMIT $1`
	entries := db.List(tx, query, args, func(e *Entry) []any {
		return []any{&e.Seq, db.Time(&e.Time), &e.Actor, &e.Action, &e.Subject, &e.Node, (*[]byte)(&e.Details), &e.Hash}
	})
	for i, e := range entries {
		// Details that someone has altered must still encode, so that verification can report them.
		if !json.Valid(e.Details) {
			entries[i].Details = json.RawMessage(db.ToJSON(string(e.Details)))
		}
	}
	if f.Latest {
		slices.Reverse(entries)
	}
	return entries
}
