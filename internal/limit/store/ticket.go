package store

import "encoding/binary"

// TicketID names a ticket's record. It is a digest of the ticket's text, so an
// altered ticket finds no record.
type TicketID [14]byte

// Holder returns the number that identifies the ticket's permits. It has few enough bits for a
// double to hold it exactly.
func (id TicketID) Holder() int64 { return int64(binary.BigEndian.Uint64(id[:]) >> 12) }

// TicketAction is what a step does with a ticket.
type TicketAction uint8

// The actions on a ticket.
const (
	// NoTicket says that the step has no ticket.
	NoTicket TicketAction = iota
	// Open records a ticket, with a receipt for each charge, if the step is admitted.
	Open
	// Finish closes an open ticket and applies the step's Force and Refund charges. Each charge
	// corrects the charge at the same index of the step that opened the ticket.
	Finish
	// Renew extends an open ticket, and the permits among the step's Peek charges, which match the
	// opening charges by index. A permit that has lapsed gets a Wait of algorithm.Never, and a
	// permit in a Refund charge is released.
	Renew
	// Try is like Open, but stores no record. It returns the receipts in Step.Receipts instead.
	Try
	// Undo is like Finish, but uses the receipts that Try returned in place of a record.
	Undo
)

// Redeems reports whether the action's charges correct earlier charges, as those of Finish, Renew
// and Undo do.
func (a TicketAction) Redeems() bool { return a == Finish || a == Renew || a == Undo }

// TicketStatus is the state in which Finish or Renew found a ticket.
type TicketStatus uint8

// A step's charges are applied only if its ticket was found open.
const (
	// TicketOpen says that the ticket had neither been finished nor expired.
	TicketOpen TicketStatus = iota
	// TicketFinished says that an earlier step has finished the ticket.
	TicketFinished
	// TicketGone says that the ticket has no record, because it has expired or was never opened.
	TicketGone
)

// Ticket says what a step does with which ticket. The zero value means that the step has no ticket.
type Ticket struct {
	Action TicketAction
	ID     TicketID
	// Life is how long the record lasts from this step, in microseconds.
	Life int64
	// Optional says that no enforced charge needs the record, so a full store may leave it out.
	Optional bool

	// Found is the ticket's state before the step, which the store fills in.
	Found TicketStatus
}
