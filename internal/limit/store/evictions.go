package store

import "context"

// Evictions counts what has given way to a flood of keys.
type Evictions struct {
	// Dropped is the number of counters whose usage was forgiven.
	Dropped int64 `json:"dropped"`
	// Spent is how many of those may have had nothing left.
	Spent int64 `json:"spent"`
	// LargestShare is at least the largest share of a quota that was forgiven, from 0 to 1.
	LargestShare float64 `json:"largest_share"`
	// Condensed is the number of spent counters that were moved to a smaller form, in which
	// they are still denied.
	Condensed int64 `json:"condensed"`
	// Tickets is the number of open tickets that were dropped. Their charges stand.
	Tickets int64 `json:"tickets"`
	// Copies is how often a budget's counter was left out of the node's copy. Redis still has it.
	Copies int64 `json:"copies"`
}

// Add counts more in.
func (e *Evictions) Add(more Evictions) {
	e.Dropped += more.Dropped
	e.Spent += more.Spent
	e.Condensed += more.Condensed
	e.Tickets += more.Tickets
	e.Copies += more.Copies
	e.LargestShare = max(e.LargestShare, more.LargestShare)
}

// Trimmer is a shared store that a flood of keys can fill, unless its nodes trim it.
type Trimmer interface {
	// Trim deletes little-used counters of those tables, if the store is short of room. Any
	// number of nodes may call it, each about once a second. With an error, the result has what
	// was done before it.
	Trim(ctx context.Context, tables []Counted, maxKeys int) (Trimmed, error)
}

// Trimmed is what one Trim did.
type Trimmed struct {
	// Dropped is the number of counters whose usage was forgiven.
	Dropped int64
	// LargestShare is at least the largest share of a quota that was forgiven. It is below 1.
	LargestShare float64
	// Stuck names a table that had to give way and could not, since its counters are spent.
	// Finding that out takes many calls, so the next Trim should wait for some tens of seconds.
	Stuck string
}
