package control

import (
	"cmp"
	"context"
	"encoding/json"
	"math"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	// The records of denials are kept this long at most, and up to this many bytes.
	denialHistory = 7 * 24 * time.Hour
	denialsSize   = 256 << 20
	// searchedSize is how much of that one search reads.
	searchedSize = 32 << 20
	// reportDelay is how long a denial's record may take to arrive.
	reportDelay = fleet.ReportEvery + 2*time.Second
)

func (t *tx) takeDenials(records []fleet.Denial) {
	text := toJSON(records)
	if len(records) == 0 || text == "" {
		return
	}
	first := int64(math.MaxInt64)
	last := int64(0)
	for i := range records {
		r := &records[i]
		first = min(first, r.ID.Time)
		last = max(last, r.ID.Time)
		if r.Alike > 0 {
			first, last = min(first, r.First.UnixMicro()), max(last, r.Last.UnixMicro())
		}
	}
	var place int64
	t.get(`SELECT coalesce(max(place), 0) FROM denials`, nil, &place)
	place += int64(len(text))
	t.exec(
		`INSERT INTO denials (place, node, first_at, last_at, taken_at, records) VALUES ($1, $2, $3, $4, $5, $6)`,
		place,
		int64(records[0].ID.Node),
		first,
		last,
		asTime{&t.at},
		text,
	)
	t.exec(`DELETE FROM denials WHERE place <= $1`, place-cmp.Or(t.options.denialsSize, denialsSize))
}

// Mark says that a denial should not have happened.
type Mark struct {
	By     string    `json:"by"`
	At     time.Time `json:"at"`
	Reason string    `json:"reason"`
}

// Explained is a denial's record, or else what its ID says.
type Explained struct {
	fleet.Denial
	// Like is the denial whose attributes and numbers these are, if the one that was asked for has no record of its own.
	Like engine.ID `json:"like,omitzero"`
	// FromID says that there is no record. It then has no numbers, and no key until one is confirmed.
	FromID bool `json:"from_id,omitempty"`
	// KeyedBy names the attributes that make up the key, if there is no record.
	KeyedBy      []string      `json:"keyed_by,omitempty"`
	Confirmation *Confirmation `json:"confirmation,omitempty"`
	Wrong        *Mark         `json:"marked_wrong,omitempty"`
}

// Explain waits for the record of a denial that has only just happened. If none comes, it goes by the ID.
func (p *Plane) Explain(ctx context.Context, id engine.ID) (x Explained, err error) {
	for began := time.Now(); ; {
		var found bool
		err = p.read(ctx, func(t *tx) error {
			stamp := t.readStamp(id)
			x, found = t.denial(id, stamp)
			// The store's clock, which an id has, may be off. That matters less where the id alone gives an answer.
			age := t.at.Sub(id.Instant())
			isOld := age.Abs() > clockSlack || stamp != nil && age > 2*fleet.ReportEvery
			if !found && (isOld || time.Since(began) > reportDelay || !t.awaitsReport(began)) {
				if stamp == nil {
					return p.notOnRecord(id)
				}
				x = t.fromStamp(id, stamp)
				found = true
			}
			x.Wrong = t.markOf(id)
			return nil
		})
		if err != nil || found {
			return x, err
		}
		if err := sleep.For(ctx, pollEvery); err != nil {
			return x, err
		}
	}
}

// awaitsReport is false once each node that is in touch has reported since then.
func (t *tx) awaitsReport(since time.Time) bool {
	return slices.ContainsFunc(t.nodes(), func(n NodeStatus) bool {
		silence := t.at.Sub(n.SeenAt)
		return silence <= silentAfter && silence > time.Since(since)-time.Second
	})
}

func (p *Plane) notOnRecord(id engine.ID) error {
	at := id.Instant().Format(time.RFC3339)
	kept := p.options.History
	if !id.Stamp.IsPresent {
		kept = min(kept, denialHistory)
	}
	const hint = "`weir explain NAME=VALUE...` shows what applies to a caller now"
	switch {
	case p.now().Sub(id.Instant()) > kept:
		return refusal(
			http.StatusNotFound,
			"that decision was made at %s, and denials are kept for %s",
			at,
			policy.SpanWords(kept),
		)
	case id.Stamp.IsPresent:
		return refusal(
			http.StatusNotFound,
			"no denial with that id, from %s, is known here: the id is mistyped, or its node has not reported to this control plane. %s",
			at,
			hint,
		)
	}
	return refusal(
		http.StatusNotFound,
		"no denial with that id, from %s, is on record: the request was admitted, or its node does not report to this control plane, "+
			"or runs an earlier release and had more denials than are kept. %s",
		at,
		hint,
	)
}

// denial finds the record of its own, or one that stands for it. stamp may be nil.
func (t *tx) denial(id engine.ID, stamp *reading) (x Explained, found bool) {
	isAlike := func(other engine.ID) bool {
		if stamp != nil {
			return stamp.Alike(id, other)
		}
		return other.Stamp == id.Stamp && other.Cause == id.Cause
	}
	for _, records := range list(t, `SELECT records FROM denials WHERE node = $1 AND last_at >= $2 AND first_at <= $2`, with(int64(id.Node), id.Time),
		func(records *[]fleet.Denial) []any { return with(asJSON{records}) }) {
		for _, r := range records {
			if r.ID == id {
				x = Explained{Denial: r}
				found = true
			} else if !found && r.Alike > 0 && !id.Instant().Before(r.First) && !id.Instant().After(r.Last) && isAlike(r.ID) {
				x = Explained{Denial: r, Like: r.ID}
				found = true
				x.ID, x.Time = id, id.Instant()
			}
		}
	}
	return x, found
}

func (t *tx) markOf(id engine.ID) (mark *Mark) {
	t.get(`SELECT mark FROM wrong_denials WHERE id = $1`, with(id.String()), asJSON{&mark})
	return mark
}

// DenialQuery picks the denials that have all of the attributes, and were decided by the limit if it names one.
type DenialQuery struct {
	Attributes map[string]string `json:"attributes,omitempty"`
	Limit      string            `json:"limit,omitempty"`
	Most       int               `json:"max,omitempty"`
}

// DenialPage has the latest first.
type DenialPage struct {
	Denials []Explained `json:"denials"`
	// SearchedSince is set if the search ended before the oldest record.
	SearchedSince time.Time `json:"searched_since,omitzero"`
}

// Denials searches the records, from the latest back.
func (p *Plane) Denials(ctx context.Context, q DenialQuery) (page DenialPage, err error) {
	const most = 1000
	q.Most = cmp.Or(q.Most, 20)
	if q.Most < 0 || q.Most > most || len(q.Attributes) > policy.MaxAttributes {
		return page, invalid("ask for 1 to %d denials, by at most %d attributes", most, policy.MaxAttributes)
	}
	err = p.read(ctx, func(t *tx) error {
		if enforced, err := t.policy(t.Enforced); err == nil {
			for name, value := range q.Attributes {
				q.Attributes[name] = enforced.Spell(name, value)
			}
		}
		page = t.search(q)
		slices.SortStableFunc(page.Denials, func(a, b Explained) int { return b.Time.Compare(a.Time) })
		page.Denials = page.Denials[:min(len(page.Denials), q.Most)]
		for i := range page.Denials {
			page.Denials[i].Wrong = t.markOf(page.Denials[i].ID)
		}
		return nil
	})
	return page, err
}

func (t *tx) search(q DenialQuery) DenialPage {
	type stored struct {
		place   int64
		takenAt time.Time
		records string
	}
	page := DenialPage{Denials: []Explained{}}
	read := 0
	// Other nodes' reports of the same seconds may have later denials.
	var enoughAt time.Time
	for before := int64(math.MaxInt64); ; {
		batch := list(
			t,
			`SELECT place, taken_at, records FROM denials WHERE place < $1 ORDER BY place DESC LIMIT 16`,
			with(before),
			func(s *stored) []any { return with(&s.place, asTime{&s.takenAt}, &s.records) },
		)
		if len(batch) == 0 {
			return page
		}
		for _, s := range batch {
			if read > searchedSize || enoughAt.Sub(s.takenAt) > fleet.ReportEvery {
				if enoughAt.IsZero() {
					page.SearchedSince = s.takenAt
				}
				return page
			}
			before, read, page.Denials = s.place, read+len(s.records), q.appendMatches(page.Denials, s.records)
			if len(page.Denials) >= q.Most {
				enoughAt = cmp.Or(enoughAt, s.takenAt)
			}
		}
	}
}

func (q DenialQuery) appendMatches(found []Explained, text string) []Explained {
	for name, value := range q.Attributes {
		if !strings.Contains(text, toJSON(name)+":"+toJSON(value)) {
			return found
		}
	}
	var records []fleet.Denial
	_ = json.Unmarshal([]byte(text), &records) // it was encoded here
	for _, r := range records {
		matches := q.Limit == "" || r.Limit == q.Limit
		for name, value := range q.Attributes {
			matches = matches && r.Attributes[name] == value
		}
		if matches {
			found = append(found, Explained{Denial: r})
		}
	}
	return found
}

// MarkRequest says why a denial was wrong, or with Undo, why it was not after all.
type MarkRequest struct {
	Reason string `json:"reason"`
	Undo   bool   `json:"undo,omitempty"`
	// Attributes, if given, must give the denial's key. Without them, one that has no record counts for no tenant.
	Attributes map[string]string `json:"attributes,omitempty"`
}

// MarkDenial changes no counter and no limit. Marking one twice counts once.
func (p *Plane) MarkDenial(ctx context.Context, actor Actor, id engine.ID, m MarkRequest) (x Explained, err error) {
	if err := checkReason(m.Reason); err != nil {
		return x, err
	}
	x, err = p.Confirmed(ctx, id, m.Attributes)
	if err != nil {
		return x, err
	}
	var isNew bool
	err = p.change(ctx, actor, func(t *tx) error {
		about := details{"reason": m.Reason, "limit": x.Limit, "key": storable(x.Key, 500), "version": x.PolicyVersion}
		x.Wrong = t.markOf(id)
		switch {
		case m.Undo && x.Wrong != nil:
			t.exec(`DELETE FROM wrong_denials WHERE id = $1`, id.String())
			t.audit("denial_unmarked", "denial "+id.String(), about)
			x.Wrong = nil
		case !m.Undo && x.Wrong == nil:
			x.Wrong = &Mark{actor.Name, t.at, m.Reason}
			isNew = true
			t.exec(
				`INSERT INTO wrong_denials (id, denied_at, row_key, mark) VALUES ($1, $2, $3, $4)`,
				id.String(),
				id.Time,
				asJSON{fleet.RowKey{Labels: x.Labels(), Region: x.Region}},
				asJSON{x.Wrong},
			)
			t.audit("denial_marked_wrong", "denial "+id.String(), about)
		}
		return nil
	})
	if err == nil && isNew {
		p.marked.Add(1)
	}
	return x, err
}

// Marked counts the denials that have been marked as wrong through this control plane since its start.
func (p *Plane) Marked() int64 { return p.marked.Load() }

func (t *tx) wrongDenials(from, to time.Time) []fleet.RowKey {
	return list(
		t,
		`SELECT row_key FROM wrong_denials WHERE denied_at >= $1 AND denied_at < $2`,
		with(from.Add(-reportDelay).UnixMicro(), to.UnixMicro()),
		func(key *fleet.RowKey) []any { return with(asJSON{key}) },
	)
}
