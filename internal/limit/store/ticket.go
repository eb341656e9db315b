package store

import "encoding/binary"

// TicketID names a ticket's record. It is a digest of the ticket's text, so an
// altered ticket finds no record.
type TicketID [14]byte

// Holder names the ticket's permits, in few enough bits for a double.
func (id TicketID) Holder() int64 { return int64(binary.BigEndian.Uint64(id[:]) >> 12) }

// TicketAction is what a step does with a ticket.
type TicketAction uint8

const (
	// NoTicket is a step without one.
	NoTicket TicketAction = iota
	// Open records a ticket, with a receipt for each charge, if the step is admitted.
	Open
	// Finish closes an open ticket and applies the step's Force and Refund
	// charges, which line up with those that opened it.
	Finish
	// Renew extends an open ticket, and the permits among the step's Peek
	// charges, which line up likewise. A permit that has lapsed gets a Wait of Never,
	// and one in a Refund charge is freed.
	Renew
	// Try is Open with no record: the receipts go to the caller.
	Try
	// Undo is Finish with those receipts.
	Undo
)

// Redeems reports whether the action's charges correct earlier ones.
func (a TicketAction) Redeems() bool { return a == Finish || a == Renew || a == Undo }

// TicketStatus is what Finish or Renew found.
type TicketStatus uint8

// The step is applied only to a ticket that was found open.
const (
	TicketOpen TicketStatus = iota
	TicketFinished
	TicketGone
)

// Ticket is a step's ticket.
type Ticket struct {
	Action TicketAction
	ID     TicketID
	// Life is how long the record lasts from this step, in microseconds.
	Life int64
	// Optional says that no enforced charge needs the record, so a full store may leave it out.
	Optional bool

	Found TicketStatus
}
