package replay

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/algorithm"
	"github.com/weirhq/weir/internal/amount"
	"github.com/weirhq/weir/internal/engine"
	"github.com/weirhq/weir/internal/logfile"
	"github.com/weirhq/weir/internal/policy"
)

// CostColumns names the fields whose sum is a request's cost in a unit.
type CostColumns struct {
	Unit    string
	Columns []string
}

// ParseCosts reads texts like tokens=Input+Output.
func ParseCosts(texts []string) (costs []CostColumns, err error) {
	for _, text := range texts {
		unit, sum, _ := strings.Cut(text, "=")
		cost := CostColumns{Unit: strings.TrimSpace(unit)}
		for column := range strings.SplitSeq(sum, "+") {
			cost.Columns = append(cost.Columns, strings.TrimSpace(column))
		}
		if cost.Unit == "" || slices.Contains(cost.Columns, "") {
			return nil, fmt.Errorf("%q must be UNIT=COLUMN, or a sum like tokens=Input+Output", text)
		}
		if slices.ContainsFunc(costs, func(other CostColumns) bool { return other.Unit == cost.Unit }) {
			return nil, errors.New("a unit is given twice; add its columns with +")
		}
		costs = append(costs, cost)
	}
	return costs, nil
}

// schema lays out the fields that a replay needs: the policy's attributes, the
// cost columns in order, and the status.
type schema struct {
	policy           *policy.Policy
	costs            []CostColumns
	fields, required []string
	status           int
	seen             []bool
}

func newSchema(p *policy.Policy, costs []CostColumns) *schema {
	s := &schema{policy: p, costs: costs}
	for _, cost := range costs {
		s.required = append(s.required, cost.Columns...)
	}
	s.fields = slices.Concat(p.Attributes(), s.required, []string{"status"})
	s.status, s.seen = len(s.fields)-1, make([]bool, len(s.fields))
	return s
}

func (s *schema) fill(r *engine.Request, e *logfile.Entry) error {
	*r = engine.Request{Attributes: r.Attributes[:0], Costs: r.Costs[:0], Ticket: engine.TicketIfNeeded}
	attributes := len(s.policy.Attributes())
	for i, value := range e.Values {
		if s.seen[i] = s.seen[i] || value.Present; value.Present && i < attributes {
			r.Attributes = append(r.Attributes, s.fields[i], value.Text)
		}
	}
	values := e.Values[attributes:]
	for _, cost := range s.costs {
		sum, carried, err := cost.sum(values)
		if err != nil {
			return err
		}
		if values = values[len(cost.Columns):]; carried {
			r.Costs = append(r.Costs, amount.Cost{Unit: cost.Unit, Amount: sum})
		}
	}
	return nil
}

// sum counts an absent column as 0. With all absent, the request has no such cost.
func (c CostColumns) sum(values []logfile.Value) (sum amount.Decimal, carried bool, err error) {
	for i, column := range c.Columns {
		if !values[i].Present {
			continue
		}
		part, err := amount.Parse(values[i].Text)
		if err == nil {
			sum, err = sum.Plus(part)
		}
		if err != nil {
			return sum, false, fmt.Errorf("%s %.64q %w", column, values[i].Text, err)
		}
		carried = true
	}
	return sum, carried, nil
}

// warnings names what makes the result differ from what the policy would do live.
func (s *schema) warnings() (warnings []string) {
	var absent []string
	for i, name := range s.fields[:s.status] {
		if !s.seen[i] && (i >= len(s.policy.Attributes()) || s.policy.Asks(name)) {
			absent = append(absent, policy.Printable(name))
		}
	}
	if absent != nil {
		warnings = append(warnings, "no line has "+listSome(absent))
	}
	var uncosted, permits, countIf []string
	for _, l := range s.policy.Limits {
		name := policy.Printable(l.Name)
		if l.Unit != amount.Requests && !slices.ContainsFunc(s.costs, func(c CostColumns) bool { return c.Unit == l.Unit }) {
			uncosted = append(uncosted, fmt.Sprintf("%s (--cost %s=COLUMN)", name, policy.Printable(l.Unit)))
		}
		if l.Quota.Rule.Kind == algorithm.Permits {
			permits = append(permits, name)
		}
		if len(l.CountIf) > 0 && !s.seen[s.status] {
			countIf = append(countIf, name)
		}
	}
	if uncosted != nil {
		warnings = append(warnings, "no cost is given for "+listSome(uncosted))
	}
	if permits != nil {
		warnings = append(warnings, "each request ends as it begins, so concurrency is not tried for "+listSome(permits))
	}
	if countIf != nil {
		warnings = append(warnings, "no line has a status, so every request counts for "+listSome(countIf))
	}
	return warnings
}

func listSome(names []string) string {
	const listed = 10
	if len(names) > listed {
		names = append(names[:listed:listed], fmt.Sprintf("%d more", len(names)-listed))
	}
	return strings.Join(names, ", ")
}
