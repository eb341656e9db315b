// Package denials stores the records of denied requests that nodes report, and explains a denial
// from its record or, failing that, from its ID alone.
//
// denials.go stores and searches records, and explain.go looks up one denial. stamp.go decodes an
// ID's stamp, the bits that encode the deciding version and limit. confirm.go checks whether the
// attributes that an operator guesses produce a denial's key. marks.go marks denials as wrong.
package denials

import (
	"cmp"
	"encoding/json"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/versions"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	// maxAge is the longest that records are kept.
	maxAge = 7 * 24 * time.Hour
	// DefaultMaxSize is how many bytes of records are kept.
	DefaultMaxSize = 256 << 20
	// searchedSize is how many bytes of records one search reads.
	searchedSize = 32 << 20
	// reportDelay is how long a denial's record may take to arrive.
	reportDelay = fleet.ReportEvery + 2*time.Second
)

// Store reads and marks denials within one transaction. It is not safe for concurrent use.
type Store struct {
	tx       *state.Tx
	versions versions.Store
}

// NewStore returns a Store that works in tx.
func NewStore(tx *state.Tx, v versions.Store) Store { return Store{tx, v} }

// Record stores the denials of one report, and deletes the oldest records beyond maxSize bytes.
func Record(tx *state.Tx, records []fleet.Denial, maxSize int64) {
	text := db.ToJSON(records)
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
			first = min(first, r.First.UnixMicro())
			last = max(last, r.Last.UnixMicro())
		}
	}
	// The column place is a running total of the rows' sizes in bytes, up to and including each
	// row.
	var place int64
	tx.Get(`SELECT coalesce(max(place), 0) FROM denials`, nil, &place)
	place += int64(len(text))
	const insert = `INSERT INTO denials (place, node, first_at, last_at, taken_at, records)
		VALUES ($1, $2, $3, $4, $5, $6)`
	tx.Exec(insert, place, int64(records[0].ID.Node), first, last, db.Time(&tx.Now), text)
	tx.Exec(`DELETE FROM denials WHERE place <= $1`, place-maxSize)
}

// Prune deletes the marks on wrong denials, and the secrets that decode denial IDs, once they are
// older than history. It deletes records after that time too, or after a week if that is sooner.
func Prune(tx *state.Tx, history time.Duration) {
	oldest := tx.Now.Add(-history).UnixMicro()
	tx.Exec(`DELETE FROM wrong_denials WHERE denied_at < $1`, oldest)
	tx.Exec(`DELETE FROM issuers WHERE seen_at < $1`, oldest)
	tx.Exec(`DELETE FROM denials WHERE taken_at < $1`, tx.Now.Add(-min(history, maxAge)).UnixMicro())
}

// Query selects denials.
type Query struct {
	// Attributes must all be among a denial's attributes.
	Attributes map[string]string `json:"attributes,omitempty"`
	// Limit, if set, must be the limit that decided the denial.
	Limit string `json:"limit,omitempty"`
	// Most is the greatest number of denials to return. It defaults to 20.
	Most int `json:"max,omitempty"`
}

// Normalize fills in the query's default, and refuses a query that asks for too much.
func (q *Query) Normalize() error {
	const most = 1000
	q.Most = cmp.Or(q.Most, 20)
	if q.Most < 0 || q.Most > most || len(q.Attributes) > policy.MaxAttributes {
		return refusal.Invalid.New("ask for 1 to %d denials, by at most %d attributes", most, policy.MaxAttributes)
	}
	return nil
}

// Page is the result of a search, with the latest denial first.
type Page struct {
	Denials []Explained `json:"denials"`
	// SearchedSince is how far back the search went, if it gave up before the oldest record.
	SearchedSince time.Time `json:"searched_since,omitzero"`
}

// Search returns the latest denials that match a normalized query. It rewrites q.Attributes into
// their stored form, in which secrets are hashed.
func (s Store) Search(q Query) Page {
	if enforced, err := s.versions.Policy(s.tx.Enforced); err == nil {
		for name, value := range q.Attributes {
			q.Attributes[name] = enforced.Normalize(name, value)
		}
	}
	page := scan(s.tx, q)
	slices.SortStableFunc(page.Denials, func(a, b Explained) int { return b.Time.Compare(a.Time) })
	page.Denials = page.Denials[:min(len(page.Denials), q.Most)]
	for i := range page.Denials {
		page.Denials[i].Wrong = markOf(s.tx, page.Denials[i].ID)
	}
	return page
}

// scan reads reports from the latest back, until it has enough matches or has read searchedSize
// bytes.
func scan(tx *state.Tx, q Query) Page {
	type report struct {
		place   int64
		takenAt time.Time
		records string
	}
	const query = `SELECT place, taken_at, records FROM denials WHERE place < $1 ORDER BY place DESC LIMIT 16`
	page := Page{Denials: []Explained{}}
	bytesRead := 0
	// enoughAt is the time of the report that brought enough matches. The scan goes on a little
	// further, since other nodes' reports of the same seconds may have later denials.
	var enoughAt time.Time
	for before := int64(math.MaxInt64); ; {
		batch := db.List(tx.Tx, query, []any{before}, func(r *report) []any {
			return []any{&r.place, db.Time(&r.takenAt), &r.records}
		})
		if len(batch) == 0 {
			return page
		}
		for _, r := range batch {
			if bytesRead > searchedSize || enoughAt.Sub(r.takenAt) > fleet.ReportEvery {
				if enoughAt.IsZero() {
					page.SearchedSince = r.takenAt
				}
				return page
			}
			before = r.place
			bytesRead += len(r.records)
			page.Denials = q.appendMatches(page.Denials, r.records)
			if len(page.Denials) >= q.Most {
				enoughAt = cmp.Or(enoughAt, r.takenAt)
			}
		}
	}
}

// appendMatches appends the matching denials from text, the JSON of one report's records.
func (q *Query) appendMatches(found []Explained, text string) []Explained {
	// Most reports can be ruled out without decoding them.
	for name, value := range q.Attributes {
		if !strings.Contains(text, db.ToJSON(name)+":"+db.ToJSON(value)) {
			return found
		}
	}
	var records []fleet.Denial
	_ = json.Unmarshal([]byte(text), &records) // Record encoded this text.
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
