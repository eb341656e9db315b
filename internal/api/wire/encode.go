package wire

import (
	"fmt"
	"strconv"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

// encoder builds a JSON body. It records an error for the first string that is not valid UTF-8. Its
// costs, integer and flag methods leave out a member whose value is empty, zero or false.
type encoder struct {
	body []byte
	err  error
}

func (e *encoder) raw(json string) { e.body = append(e.body, json...) }

func (e *encoder) text(text string) {
	var err error
	e.body, err = jsontext.AppendQuote(e.body, text)
	if err != nil && e.err == nil {
		e.err = fmt.Errorf("%.64q is not valid UTF-8, so it cannot be sent to a node", text)
	}
}

// key writes the name of the next member of the current object, after a comma if needed.
func (e *encoder) key(name string) {
	if e.body[len(e.body)-1] != '{' {
		e.raw(",")
	}
	e.text(name)
	e.raw(":")
}

func (e *encoder) costs(name string, costs []amount.Cost) {
	if len(costs) == 0 {
		return
	}
	e.key(name)
	e.raw("{")
	for _, cost := range costs {
		e.key(cost.Unit)
		e.body = cost.Amount.Append(e.body)
	}
	e.raw("}")
}

func (e *encoder) integer(name string, n int64) {
	if n != 0 {
		e.key(name)
		e.body = strconv.AppendInt(e.body, n, 10)
	}
}

func (e *encoder) flag(name string, on bool) {
	if on {
		e.key(name)
		e.raw("true")
	}
}

// EncodeCheck returns the JSON body of a request to CheckPath. It fails if the attributes are
// invalid, or if a string is not UTF-8.
func EncodeCheck(r *decision.Request) ([]byte, error) {
	if err := policy.CheckAttributes(r.Attributes); err != nil {
		return nil, err
	}
	e := encoder{body: make([]byte, 0, 256)}
	e.raw(`{"attributes":{`)
	for i := 0; i < len(r.Attributes); i += 2 {
		if !isReplaced(r.Attributes[i], r.Attributes[i+2:]) {
			e.key(r.Attributes[i])
			e.text(r.Attributes[i+1])
		}
	}
	e.raw("}")
	e.costs("cost", r.Costs)
	e.flag("peek", r.Peek)
	e.flag("ticket", r.Ticket == decision.TicketAlways)
	e.flag("final", r.Ticket == decision.TicketIfNeeded)
	e.flag("loose_path", r.LoosePath)
	e.integer("wait_ms", roundUp(r.Wait, time.Millisecond))
	return append(e.body, '}'), e.err
}

// isReplaced reports whether name appears again in the later name-value pairs. Only the last value
// of a name is sent, since that is the value that the engine uses.
func isReplaced(name string, later []string) bool {
	for i := 0; i < len(later); i += 2 {
		if later[i] == name {
			return true
		}
	}
	return false
}

// EncodeTicket returns the JSON body of a request to FinishPath or, if usage is zero, to RenewPath.
// It fails if a string is not UTF-8.
func EncodeTicket(ticket string, usage decision.Usage) ([]byte, error) {
	e := encoder{body: []byte(`{"ticket":`)}
	e.text(ticket)
	e.costs("used", usage.Used)
	e.flag("permits_only", usage.PermitsOnly)
	e.integer("status", int64(usage.Status))
	return append(e.body, '}'), e.err
}
