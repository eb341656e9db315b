package weir

import (
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
)

// Request describes a request for a limiter to decide. The zero value has no attributes and costs
// one request. Building a Request does not allocate.
type Request struct {
	// Attrs are the attributes by which the policy selects limits and their counters.
	Attrs Attrs
	// Costs lists what the request costs, with at most one entry for each unit. The cost in the
	// unit "requests" is 1 unless an entry gives another.
	Costs []Cost
	// Peek asks for the decision without charging anything.
	Peek bool
	// Final says that Costs are exact. Otherwise a cost in any unit but "requests" is taken as an
	// estimate, and the store keeps a ticket so that [Decision.Settle] can correct it.
	Final bool
	// Ticket makes the store keep a ticket in any case, so that even a cost in "requests" can be
	// corrected by [Decision.Settle].
	Ticket bool

	origin origin
}

// origin says whether a request came from RequestFrom.
type origin uint8

const (
	// originProgram marks a request that the calling program built itself.
	originProgram origin = iota
	// originEndUser marks a request that RequestFrom built from an end user's HTTP request.
	originEndUser
	// originNoRules marks an end user's request whose attributes are unknown, because no node
	// responded with the rules for reading them.
	originNoRules
)

// Attrs lists a request's attributes as alternating names and values:
//
//	weir.Attrs{"tenant", "acme", "path", "/api/chat"}
//
// A request may have up to 64 attributes, and each name or value up to 4 KiB. If a name appears more
// than once, its last value is used.
type Attrs []string

// Cost is an exact decimal amount of a unit, equal to Amount × 10^-Decimals. For example, $0.0125
// is Cost{Unit: "usd", Amount: 125, Decimals: 4}.
type Cost struct {
	// Unit is the unit's name in the policy, such as "requests", "tokens" or "usd".
	Unit string
	// Amount holds the digits of the amount. It must not be negative.
	Amount int64
	// Decimals is how many of those digits come after the decimal point.
	Decimals uint8
}

// copyTo copies r into an empty engine request, reusing the capacity of its slices.
func (r *Request) copyTo(target *decision.Request) {
	target.Attributes = append(target.Attributes, r.Attrs...)
	target.Costs = appendCosts(target.Costs, r.Costs)
	target.Peek = r.Peek
	target.Ticket = decision.TicketModeOf(r.Ticket, r.Final)
	target.LoosePath = r.origin != originProgram
}

func appendCosts(target []amount.Cost, costs []Cost) []amount.Cost {
	for _, c := range costs {
		value := amount.Decimal{Digits: c.Amount, Decimals: int(c.Decimals)}
		target = append(target, amount.Cost{Unit: c.Unit, Amount: value})
	}
	return target
}
