package store

import "context"

// Evictions counts what a store has evicted in order to stay within its cap on keys.
type Evictions struct {
	// Dropped is the number of counters that were deleted, so that their usage was forgiven.
	Dropped int64 `json:"dropped"`
	// Spent is how many of the dropped counters may have had nothing left.
	Spent int64 `json:"spent"`
	// LargestShare is an upper bound on the largest share of a quota that was forgiven, from 0 to
	// 1.
	LargestShare float64 `json:"largest_share"`
	// Condensed is the number of spent counters that were moved to a smaller form, in which they
	// still deny requests.
	Condensed int64 `json:"condensed"`
	// Tickets is the number of open tickets that were dropped. Their charges stand.
	Tickets int64 `json:"tickets"`
	// Copies is how often a budget's counter was evicted from the copy that the node keeps as a
	// backup. Redis still has such a counter.
	Copies int64 `json:"copies"`
}

// Add adds the counts of more to e, and keeps the larger LargestShare.
func (e *Evictions) Add(more Evictions) {
	e.Dropped += more.Dropped
	e.Spent += more.Spent
	e.Condensed += more.Condensed
	e.Tickets += more.Tickets
	e.Copies += more.Copies
	e.LargestShare = max(e.LargestShare, more.LargestShare)
}

// Trimmer is a shared store that has no cap on keys of its own. A flood of keys can fill it unless
// its nodes call Trim.
type Trimmer interface {
	// Trim deletes little-used counters of the given tables if the store is short of memory, or
	// holds far more than maxKeys counters of one table. It blocks on the network. Any number of
	// nodes may call it, each about once a second. With an error, the result says what was deleted
	// before the error.
	Trim(ctx context.Context, tables []Counted, maxKeys int) (Trimmed, error)
}

// Trimmed is the result of one call of Trim.
type Trimmed struct {
	// Dropped is the number of counters whose usage was forgiven.
	Dropped int64
	// LargestShare is an upper bound on the largest share of a quota that was forgiven. It is below
	// 1.
	LargestShare float64
	// Stuck names a table that had to shrink and could not, since its counters are spent. Finding
	// that out takes many calls, so the next Trim should wait for some tens of seconds.
	Stuck string
}
