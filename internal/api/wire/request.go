package wire

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

// These constants bound a request.
const (
	// MaxBodySize is the most bytes in a body.
	MaxBodySize = 1 << 20
	// MaxBatch is the most checks in a batch.
	MaxBatch = 1000
	// MaxWait is the longest that a check may ask to wait.
	MaxWait = 10 * time.Minute

	maxOutcomeSize = 128
	maxLatency     = 366 * 24 * time.Hour
)

// These are the routes of the decision API.
const (
	CheckPath  = "/v1/check"
	BatchPath  = "/v1/check/batch"
	FinishPath = "/v1/finish"
	RenewPath  = "/v1/renew"
	RulesPath  = "/v1/attributes"
	StatusPath = "/v1/status"
)

// Check decodes the body of a request to CheckPath into r, which must be empty.
func (d *Decoder) Check(body *bytes.Buffer, r *decision.Request) error {
	return d.document(body, func() error { return d.check("the body", r) })
}

func (d *Decoder) check(what string, r *decision.Request) error {
	var ticket, final bool
	err := d.object(what, func(name string) (err error) {
		switch name {
		case "attributes":
			err = d.attributes(r)
		case "cost":
			err = d.costs(name, &r.Costs)
		case "peek":
			r.Peek, err = d.boolean(name)
		case "ticket":
			ticket, err = d.boolean(name)
		case "final":
			final, err = d.boolean(name)
		case "loose_path":
			r.LoosePath, err = d.boolean(name)
		case "wait_ms":
			r.Wait, err = d.milliseconds(name, MaxWait)
		default:
			err = unknownKey(name, "attributes", "cost", "peek", "ticket", "final", "loose_path", "wait_ms")
		}
		return err
	})
	r.Ticket = decision.TicketModeOf(ticket, final)
	return err
}

func (d *Decoder) attributes(r *decision.Request) error {
	return d.object("attributes", func(name string) error {
		text, kind, err := d.scalar()
		if err != nil {
			return err
		}
		if kind == '{' || kind == '[' {
			return fmt.Errorf("attribute %.64q must be a string, a number or a boolean", name)
		}
		r.Attributes = append(r.Attributes, name, text)
		if len(r.Attributes) > 2*policy.MaxAttributes {
			return policy.CheckAttributes(r.Attributes)
		}
		return nil
	})
}

// Batch decodes the body of a request to BatchPath. For each check, it calls next to get an empty
// request to fill.
func (d *Decoder) Batch(body *bytes.Buffer, next func() *decision.Request) error {
	found := false
	err := d.document(body, func() error {
		return d.object("the body", func(name string) error {
			found = name == "checks"
			if !found {
				return unknownKey(name, "checks")
			}
			return d.checks(next)
		})
	})
	if err == nil && !found {
		return errors.New(`the body has no "checks"`)
	}
	return err
}

func (d *Decoder) checks(next func() *decision.Request) error {
	if d.json.PeekKind() != '[' {
		return d.wrongKind("checks", "an array")
	}
	if _, err := d.json.ReadToken(); err != nil {
		return err
	}
	for i := 0; d.json.PeekKind() != ']'; i++ {
		if i == MaxBatch {
			return fmt.Errorf("the batch has more than %d checks", MaxBatch)
		}
		r := next()
		if err := d.check("a check", r); err != nil {
			return BatchError(i, err)
		}
		if r.Wait > 0 {
			return BatchError(i, errors.New("wait_ms cannot be used in a batch"))
		}
	}
	_, err := d.json.ReadToken()
	return err
}

// BatchError wraps err with the index of the check in a batch that caused it.
func BatchError(index int, err error) error { return fmt.Errorf("checks[%d]: %w", index, err) }

// Finish decodes the body of a request to FinishPath, and returns its ticket and usage.
func (d *Decoder) Finish(body *bytes.Buffer) (ticket string, usage decision.Usage, err error) {
	ticket, err = d.withTicket(body, func(name string) (err error) {
		switch name {
		case "used":
			err = d.costs(name, &usage.Used)
		case "status":
			var status float64
			status, err = d.number(name, 0, 599)
			if status != math.Trunc(status) {
				err = errors.New("status must be a whole number")
			}
			usage.Status = int(status)
		case "permits_only":
			usage.PermitsOnly, err = d.boolean(name)
		case "latency_ms":
			usage.Latency, err = d.milliseconds(name, maxLatency)
		case "outcome":
			usage.Outcome, err = d.text(name)
			if len(usage.Outcome) > maxOutcomeSize {
				err = fmt.Errorf("outcome is longer than %d bytes", maxOutcomeSize)
			}
		default:
			err = unknownKey(name, "ticket", "used", "status", "permits_only", "latency_ms", "outcome")
		}
		return err
	})
	return ticket, usage, err
}

// Renew decodes the body of a request to RenewPath, and returns its ticket.
func (d *Decoder) Renew(body *bytes.Buffer) (ticket string, err error) {
	return d.withTicket(body, func(name string) error { return unknownKey(name, "ticket") })
}

// withTicket decodes an object that must have a "ticket", and calls other to consume each of its
// other members.
func (d *Decoder) withTicket(body *bytes.Buffer, other func(name string) error) (ticket string, err error) {
	err = d.document(body, func() error {
		return d.object("the body", func(name string) (err error) {
			if name != "ticket" {
				return other(name)
			}
			ticket, err = d.text(name)
			return err
		})
	})
	if err == nil && ticket == "" {
		err = errors.New(`the body has no "ticket"`)
	}
	return ticket, err
}
