package weir

import (
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/engine"
)

// Request is what a limiter decides. Building one allocates nothing.
type Request struct {
	Attrs Attrs
	// Costs has at most one for each unit. That in "requests" is 1 unless given.
	Costs []Cost
	// Peek answers without charging.
	Peek bool
	// Final says that Costs are no estimates. Otherwise a cost in a unit other
	// than "requests" keeps a ticket in the store, for [Decision.Settle].
	Final bool
	// Ticket keeps one in any case, so that a cost in "requests" can be settled.
	Ticket bool

	origin origin
}

// origin says whether a request came from RequestFrom.
type origin uint8

const (
	program origin = iota
	endUser
	// withoutRules is an end user's, of which nothing is known since no node answered.
	withoutRules
)

// Attrs has the names and values of attributes in turn:
//
//	weir.Attrs{"tenant", "acme", "path", "/api/chat"}
//
// There may be 64, each of at most 4 KiB. Of two with one name, the last counts.
type Attrs []string

// Cost is an exact amount of a unit: Amount × 10^-Decimals. So $0.0125 is
// Cost{Unit: "usd", Amount: 125, Decimals: 4}.
type Cost struct {
	Unit     string
	Amount   int64
	Decimals uint8
}

func (r *Request) isPlain() bool {
	return len(r.Costs) == 0 && !r.Peek && !r.Ticket && r.origin == program
}

func (r *Request) copyTo(target *engine.Request) {
	target.Attributes = append(target.Attributes, r.Attrs...)
	target.Costs = appendCosts(target.Costs, r.Costs)
	target.Peek, target.Ticket, target.LoosePath = r.Peek, engine.WishOf(r.Ticket, r.Final), r.origin != program
}

func appendCosts(target []amount.Cost, costs []Cost) []amount.Cost {
	for _, c := range costs {
		target = append(
			target,
			amount.Cost{Unit: c.Unit, Amount: amount.Decimal{Digits: c.Amount, Decimals: int(c.Decimals)}},
		)
	}
	return target
}
