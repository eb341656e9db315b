package control

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/base/authtoken"
	"github.com/weirhq/weir/internal/control/audit"
)

// details leaves out what is empty.
type details map[string]any

func (t *tx) audit(action, subject string, d details) {
	maps.DeleteFunc(d, func(_ string, value any) bool { return reflect.ValueOf(value).IsZero() })
	encoded, err := json.Marshal(d)
	t.err = cmp.Or(t.err, err)
	t.append(audit.Entry{Time: t.at, Actor: t.actor.Name, Action: action, Subject: subject, Details: encoded}, "")
}

func (t *tx) append(e audit.Entry, eventID string) {
	t.Audit.Append(&e)
	t.exec(
		`INSERT INTO audit (seq, at, actor, action, subject, node, details, hash, event_id) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)`,
		e.Seq,
		e.Time.UnixMicro(),
		e.Actor,
		e.Action,
		e.Subject,
		e.Node,
		string(e.Details),
		e.Hash,
		sql.NullString{String: eventID, Valid: eventID != ""},
	)
}

// Filter picks audit entries. Its zero fields pick all.
type Filter struct {
	Actor, Subject, Node string
	// Action picks those that have it anywhere in theirs.
	Action       string
	Since, Until time.Time
	// After is a Seq. With Latest, the last entries are given in place of the first.
	After  int64
	Latest bool
	Most   int
}

// AuditPage has its entries in order, and the head of the whole log.
type AuditPage struct {
	Entries []audit.Entry `json:"entries"`
	Head    audit.Head    `json:"head"`
}

// Entries reads the audit log.
func (p *Plane) Entries(ctx context.Context, f Filter) (page AuditPage, err error) {
	err = p.read(ctx, func(t *tx) error {
		page = AuditPage{t.entries(f), t.Audit}
		return nil
	})
	return page, err
}

func (t *tx) entries(f Filter) []audit.Entry {
	where := "seq > $2"
	args := with(f.Most, f.After)
	and := func(given bool, condition string, arg any) {
		if given {
			args = append(args, arg)
			where += fmt.Sprintf(" AND "+condition, len(args))
		}
	}
	and(f.Actor != "", "actor = $%d", storable(f.Actor, maxNameSize))
	and(f.Subject != "", "subject = $%d", storable(f.Subject, maxNameSize))
	and(f.Node != "", "node = $%d", storable(f.Node, maxNameSize))
	and(f.Action != "", "replace(action, $%d, '') <> action", storable(strings.ToLower(f.Action), maxNameSize))
	and(!f.Since.IsZero(), "at >= $%d", f.Since.UnixMicro())
	and(!f.Until.IsZero(), "at < $%d", f.Until.UnixMicro())
	order := map[bool]string{false: "ASC", true: "DESC"}[f.Latest]
	entries := list(
		t,
		`SELECT seq, at, actor, action, subject, node, details, hash FROM audit WHERE `+where+` ORDER BY seq `+order+` LIMIT $1`,
		args,
		func(e *audit.Entry) []any {
			return with(
				&e.Seq,
				asTime{&e.Time},
				&e.Actor,
				&e.Action,
				&e.Subject,
				&e.Node,
				(*[]byte)(&e.Details),
				&e.Hash,
			)
		},
	)
	for i := range entries {
		if e := &entries[i]; !json.Valid(e.Details) {
			e.Details = json.RawMessage(
				toJSON(string(e.Details)),
			) // someone altered it, and verifying must be able to say so
		}
	}
	if f.Latest {
		slices.Reverse(entries)
	}
	return entries
}

const (
	// Each actor's refusals in a span get this many entries, and then one that counts the rest,
	// so that no one can fill the disk without a token.
	refusalSpan    = 10 * time.Minute
	refusalsInSpan = 60
)

type refusals struct {
	mu      sync.Mutex
	began   time.Time
	byActor map[string]int64
}

// RefusedCall is an admin call that was not carried out.
type RefusedCall struct {
	Route, Address string
	Refusal        *Refusal
}

// Refused audits it. If the database fails, the call stays refused.
func (p *Plane) Refused(ctx context.Context, actor Actor, call RefusedCall) {
	r := &p.refusals
	r.mu.Lock()
	if r.byActor == nil {
		r.began = p.now()
		r.byActor = map[string]int64{}
	}
	r.byActor[actor.Name]++
	count := r.byActor[actor.Name]
	r.mu.Unlock()
	if count <= refusalsInSpan {
		_ = p.change(ctx, actor, func(t *tx) error {
			t.audit(
				"call_refused",
				storable(call.Route, maxNameSize),
				details{
					"status":  call.Refusal.Status,
					"why":     storable(authtoken.Redact(call.Refusal.Detail), 500),
					"address": call.Address,
				},
			)
			return nil
		})
	}
}

func (p *Plane) sumUpRefusals(ctx context.Context, early bool) {
	r := &p.refusals
	r.mu.Lock()
	ended := r.byActor
	began := r.began
	if ended == nil || !early && p.now().Sub(began) < refusalSpan {
		r.mu.Unlock()
		return
	}
	r.byActor = nil
	r.mu.Unlock()
	for name, count := range ended {
		if count > refusalsInSpan {
			_ = p.change(ctx, Actor{Name: name}, func(t *tx) error { // only a count is lost
				t.audit("calls_refused", "", details{"more": count - refusalsInSpan, "since": began})
				return nil
			})
		}
	}
}
