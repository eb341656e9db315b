// Package nodes stores each node's last report, and writes the events that nodes report to the
// audit log. It never refuses a part of a report, since the node would send that part again for
// ever.
package nodes

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/state"
)

const (
	// SilentAfter is how long a node may go without a report before it counts as silent.
	SilentAfter = 3 * fleet.ReportEvery
	// ClockSlack is how far the clock of a node or a store may be off, and still be trusted.
	ClockSlack = 30 * time.Second
	// forgetAfter is how long a silent node stays listed.
	forgetAfter = 24 * time.Hour
	// maxEventSize bounds the details of an event, in bytes.
	maxEventSize = 16 << 10
)

// Status is the summary of a node's last report.
type Status struct {
	fleet.Status
	// SeenAt is when the report arrived.
	SeenAt time.Time `json:"seen_at"`
	// State is current, behind, refusing, silent or stale.
	State string `json:"state"`
	// instance identifies one run of the node.
	instance string
}

// IsSilent reports whether the node has missed several reports in a row by the time now.
func (n *Status) IsSilent(now time.Time) bool { return now.Sub(n.SeenAt) > SilentAfter }

// Detail is the whole of a node's last report.
type Detail struct {
	Status
	// Detail is nil until the node has sent its details.
	Detail *fleet.Detail `json:"detail,omitempty"`
}

// Record stores the status and the details from a report, in place of the last report from the same
// run of the node.
func Record(tx *state.Tx, r *fleet.Report) {
	const upsert = `INSERT INTO nodes (instance, seen_at, status, detail) VALUES ($1, $2, $3, $4)
		ON CONFLICT (instance) DO UPDATE SET
		seen_at = excluded.seen_at, status = excluded.status, detail = excluded.detail`
	tx.Exec(upsert, r.Instance, db.Time(&tx.Now), db.JSON(r.Status), db.JSON(r.Detail))
}

// AcceptSlice reports whether a numbered batch of activity (a fleet.Slice) is new for the given run
// of a node, and if so stores the number. A node sends a batch again if it got no response. Call
// Record first.
func AcceptSlice(tx *state.Tx, instance string, number int64) bool {
	var last int64
	tx.Get(`SELECT slice FROM nodes WHERE instance = $1`, []any{instance}, &last)
	if number <= last {
		return false
	}
	tx.Exec(`UPDATE nodes SET slice = $1 WHERE instance = $2`, number, instance)
	return true
}

// Remove forgets one run of a node, which is shutting down.
func Remove(tx *state.Tx, instance string) {
	tx.Exec(`DELETE FROM nodes WHERE instance = $1`, instance)
}

// Prune forgets the runs of nodes that have not reported for a day.
func Prune(tx *state.Tx) {
	tx.Exec(`DELETE FROM nodes WHERE seen_at < $1`, tx.Now.Add(-forgetAfter).UnixMicro())
}

// RecordEvent writes a node's event to the audit log, unless the log has it already, and reports
// whether it did. It first corrects whatever in *e cannot be stored as it is.
func RecordEvent(tx *state.Tx, e *fleet.Event) bool {
	id := db.StorableName(e.ID)
	if audit.HasEvent(tx.Tx, id) {
		return false
	}
	if len(e.Details) > maxEventSize || !json.Valid(e.Details) || !utf8.Valid(e.Details) {
		e.Details = json.RawMessage(`{}`)
	}
	if e.Time.Unix() <= 0 || e.Time.After(tx.Now.Add(forgetAfter)) {
		e.Time = tx.Now
	}
	// A later release may send kinds of event that are unknown here. Rename them, so that none can
	// pass for an action of the control plane.
	if !event.Kind(e.Kind).IsAudited() {
		e.Subject = e.Kind + " " + e.Subject
		e.Kind = "node_event"
	}
	entry := audit.Entry{
		Time:    e.Time,
		Actor:   tx.Actor.Name,
		Action:  e.Kind,
		Subject: db.StorableName(e.Subject),
		Node:    cmp.Or(db.StorableName(e.Node), "(unnamed)"),
		Details: e.Details,
	}
	audit.Insert(tx.Tx, &tx.AuditHead, entry, id)
	return true
}

// List returns the nodes by name. It leaves out the earlier runs of a node that has restarted.
func List(tx *state.Tx) []Status {
	const query = `SELECT instance, seen_at, status FROM nodes ORDER BY seen_at DESC`
	all := db.List(tx.Tx, query, nil, func(n *Status) []any {
		return []any{&n.instance, db.Time(&n.SeenAt), db.JSON(&n.Status)}
	})
	shown := all[:0]
	// startedAt maps each node's name to the start time of its run that reported last.
	startedAt := map[string]time.Time{}
	for _, n := range all {
		isSilent := n.IsSilent(tx.Now)
		latestStart := startedAt[n.Name]
		n.Age += tx.Now.Sub(n.SeenAt).Milliseconds()
		switch {
		case n.SeenAt.Before(latestStart) || isSilent && !latestStart.IsZero():
			continue // The node has restarted since this report.
		case n.Stale || isSilent && n.Age > n.StaleAfter:
			n.State = "stale"
			n.Stale = true
		case isSilent:
			n.State = "silent"
		case n.Refusal != "":
			n.State = "refusing"
		case n.Epoch != tx.Epoch || n.Revision < tx.Revision || n.Version != tx.Enforced:
			n.State = "behind"
		default:
			n.State = "current"
		}
		shown = append(shown, n)
		if latestStart.IsZero() {
			startedAt[n.Name] = n.SeenAt.Add(-time.Duration(n.Uptime) * time.Millisecond)
		}
	}
	slices.SortStableFunc(shown, func(a, b Status) int { return strings.Compare(a.Name, b.Name) })
	return shown
}

// ListDetails is like List, but adds each node's details.
func ListDetails(tx *state.Tx) []Detail {
	all := []Detail{}
	for _, status := range List(tx) {
		n := Detail{Status: status}
		tx.Get(`SELECT detail FROM nodes WHERE instance = $1`, []any{status.instance}, db.JSON(&n.Detail))
		all = append(all, n)
	}
	return all
}
