package memory

import (
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// A ticket's record is kept as a counter, so that it is capped, reclaimed and saved like a counter.
// Its State has the two slots below, and it has two entries for each receipt.
const (
	ticketTable = 0 // no Table has this ID

	ticketExpires  = 0
	ticketFinished = 1
)

func addReceipt(record *algorithm.Counter, r algorithm.Receipt) {
	record.Entries = append(record.Entries,
		algorithm.Entry{At: r.At, Value: r.Cost}, algorithm.Entry{At: r.Mark, Value: r.Refunded})
}

// receiptAt returns the receipt of the ticket's charge i, or the zero receipt if the record has
// none.
func receiptAt(record *algorithm.Counter, i int) algorithm.Receipt {
	if 2*i >= len(record.Entries) {
		return algorithm.Receipt{}
	}
	first := record.Entries[2*i]
	second := record.Entries[2*i+1]
	return algorithm.Receipt{At: first.At, Cost: first.Value, Mark: second.At, Refunded: second.Value}
}

// redeem finishes or renews a ticket, and applies the step's corrections. It records debt even if
// the store is at its cap on keys.
func (s *Store) redeem(step *store.Step, places []place, ticket *place) {
	var record algorithm.Counter
	found := s.load(ticket, &record)
	switch {
	case record.State[ticketExpires] <= step.Now:
		step.Ticket.Found = store.TicketGone
		record.Entries = nil
	case record.State[ticketFinished] != 0:
		step.Ticket.Found = store.TicketFinished
	default:
		step.Ticket.Found = store.TicketOpen
		next := record
		next.State[ticketExpires] = step.Now + step.Ticket.Life
		if step.Ticket.Action == store.Finish {
			next.State[ticketFinished] = 1
			next.Entries = nil
		}
		s.put(ticket, found, &next, step.Now, poolIf(step.Ticket.Action == store.Finish, sparePool))
		found.noteRequest(0)
	}
	for i := range step.Charges {
		receipt := receiptAt(&record, i)
		step.Charges[i].Outcome = store.Outcome{Skipped: receipt.At == 0}
		s.perform(step, &step.Charges[i], &places[i], false, receipt)
	}
}

// undo applies the step's corrections against the receipts that the caller got from Try.
func (s *Store) undo(step *store.Step, places []place) {
	for i, receipt := range step.Receipts {
		step.Charges[i].Outcome = store.Outcome{Skipped: receipt.At == 0}
		s.perform(step, &step.Charges[i], &places[i], false, receipt)
	}
}
