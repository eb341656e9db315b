package decision

import (
	"errors"
	"time"

	"github.com/weirhq/weir/internal/limit/amount"
)

// Finishing or renewing a ticket can fail with these errors, and with an InvalidError.
var (
	// ErrTicketGone means that no record of the ticket was found.
	ErrTicketGone = errors.New(
		"the ticket has expired, was never issued, or was issued by another node while the store was down",
	)
	// ErrTicketFinished means that an earlier call finished the ticket.
	ErrTicketFinished = errors.New("the ticket is already finished")
	// ErrPermitLapsed means that a renewal came too late for at least one of the ticket's permits.
	ErrPermitLapsed = errors.New("a permit of the ticket has lapsed; finish it to free the others")
	// ErrStoreUnavailable means that the store failed, or that the node was too busy to call it.
	ErrStoreUnavailable = errors.New("the store is unavailable")
)

// Usage reports how an admitted request ended. The caller gives it when it finishes the ticket.
type Usage struct {
	// Used has the real cost, which replaces the estimate in each unit that it names.
	Used []amount.Cost
	// Status is the HTTP status of the response. It is 0 if unknown, and a limit with count_if
	// then keeps its charge.
	Status int
	// IsUnanswered says that the backend received the request but sent no status. A limit whose
	// count_if lists a 2xx status then treats the request as a 503. A limit with any other count_if
	// keeps its charge, because otherwise a caller who can make failures time out would not pay for
	// them.
	IsUnanswered bool
	// PermitsOnly frees only the ticket's permits. A later finish can still correct estimated
	// costs, and report the status for count_if.
	PermitsOnly bool
	// FirstSince is when the ticket was issued, by the store's clock, as the decision's ID has it.
	// Set it only if no earlier finish of the ticket can have reached the store. The finish then
	// corrects budgets even if the ticket is lost or has expired.
	FirstSince time.Time
	// Prolongs makes the store keep the ticket's record for as long as any of its charges counts. A
	// ticket that PermitsOnly leaves open can then be finished late, and a late repeat of any other
	// finish is recognised.
	Prolongs bool
	// Latency and Outcome are passed to the engine's observer, and change no charge.
	Latency time.Duration
	Outcome string
}

// KnownStatus returns status if it is an HTTP status code, and otherwise 0, which means unknown.
func KnownStatus(status int) int {
	if status < 100 || status > 599 {
		return 0
	}
	return status
}
