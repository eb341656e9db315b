package replay

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/tools/logfile"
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

// checkCosts refuses another spelling of a unit that the policies know, and warns of the
// other units that none of them does.
func checkCosts(costs []CostColumns, policies []*policy.Policy) (warnings []string, err error) {
	for _, cost := range costs {
		if slices.ContainsFunc(policies, func(p *policy.Policy) bool { return p.KnowsUnit(cost.Unit) }) {
			continue
		}
		for _, p := range policies {
			if meant := p.UnitMeant(cost.Unit); meant != "" {
				return nil, fmt.Errorf("--cost: %w", policy.MisspelledUnit{Given: cost.Unit, Meant: meant})
			}
		}
		warnings = append(warnings, "no limit counts the cost in "+policy.Printable(cost.Unit))
	}
	return warnings, nil
}

// The last fields of every schema.
const (
	statusField = iota
	sampleField
	droppedField
	endUserField
	lastFields
)

// schema lays out the fields that a replay needs: the policies' attributes, the
// cost columns in order, and the last fields.
type schema struct {
	// costs has those that were named, and then those that a decision log gives by itself.
	costs            []CostColumns
	fields, required []string
	attributes, last int
	seen             []bool
	// sample and dropped are what a decision log says that it lacks.
	sample  float64
	dropped int64
}

func newSchema(costs []CostColumns, policies ...*policy.Policy) *schema {
	s := &schema{costs: slices.Clone(costs), sample: 1}
	for _, p := range policies {
		s.fields = append(
			s.fields,
			slices.DeleteFunc(
				slices.Clone(p.Attributes()),
				func(name string) bool { return slices.Contains(s.fields, name) },
			)...)
		for _, unit := range append(p.Units(), amount.Requests) {
			if !slices.ContainsFunc(s.costs, func(c CostColumns) bool { return c.Unit == unit }) {
				s.costs = append(s.costs, CostColumns{unit, []string{logfile.CostPrefix + unit}})
			}
		}
	}
	s.attributes = len(s.fields)
	for i, cost := range s.costs {
		s.fields = append(s.fields, cost.Columns...)
		if i < len(costs) {
			s.required = append(s.required, cost.Columns...)
		}
	}
	s.last = len(s.fields)
	s.fields = append(
		s.fields,
		"status",
		logfile.LogPrefix+"sample",
		logfile.LogPrefix+"dropped",
		logfile.LogPrefix+"from_end_user",
	)
	s.seen = make([]bool, s.last+lastFields)
	return s
}

func (s *schema) fill(r *engine.Request, e *logfile.Entry) error {
	last := e.Values[s.last:]
	*r = engine.Request{
		Attributes:   r.Attributes[:0],
		Costs:        r.Costs[:0],
		Ticket:       engine.TicketIfNeeded,
		TakesDigests: true,
		LoosePath:    last[endUserField].Text == "true",
	}
	for i, value := range e.Values {
		s.seen[i] = s.seen[i] || value.Present
		if value.Present && i < s.attributes {
			r.Attributes = append(r.Attributes, s.fields[i], value.Text)
		}
	}
	if last[sampleField].Present {
		sample, _ := strconv.ParseFloat(last[sampleField].Text, 64) // any other text gives the warning too
		s.sample = min(s.sample, sample)
	}
	if last[droppedField].Present {
		dropped, _ := strconv.ParseInt(last[droppedField].Text, 10, 32) // it only feeds a warning
		s.dropped += dropped
	}
	values := e.Values[s.attributes:]
	for _, cost := range s.costs {
		sum, carried, err := cost.sum(values)
		if err != nil {
			return err
		}
		values = values[len(cost.Columns):]
		if carried {
			r.Costs = append(r.Costs, amount.Cost{Unit: cost.Unit, Amount: sum, Checked: true})
		}
	}
	return nil
}

func (s *schema) has(field string) bool {
	i := slices.Index(s.fields, field)
	return i >= 0 && s.seen[i]
}

// gaps says what a decision log lacks.
func (s *schema) gaps() (warnings []string) {
	if s.sample < 1 {
		warnings = append(
			warnings,
			fmt.Sprintf(
				"the decision log has only %.4g%% of the admissions, so far too few requests are denied here; record it with --decision-log-sample 100%%",
				100*s.sample,
			),
		)
	}
	if s.dropped > 0 {
		warnings = append(
			warnings,
			fmt.Sprintf("the decision log dropped %d decisions; raise --decision-log-denials", s.dropped),
		)
	}
	return warnings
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
func (s *schema) warnings(p *policy.Policy) []string {
	var absent []string
	warnings := s.gaps()
	for i, name := range s.fields[:s.attributes+len(s.required)] {
		if !s.seen[i] && (i >= s.attributes || p.Asks(name)) {
			absent = append(absent, policy.Printable(name))
		}
	}
	if absent != nil {
		warnings = append(warnings, "no line has "+listSome(absent))
	}
	var uncosted, permits, countIf []string
	for _, l := range p.Limits {
		name := policy.Printable(l.Name)
		if l.Unit != amount.Requests && slices.Contains(s.fields, logfile.CostPrefix+l.Unit) &&
			!s.has(logfile.CostPrefix+l.Unit) {
			uncosted = append(uncosted, fmt.Sprintf("%s (--cost %s=COLUMN)", name, policy.Printable(l.Unit)))
		}
		if l.Quota.Rule.Kind == algorithm.Permits {
			permits = append(permits, name)
		}
		if len(l.CountIf) > 0 && !s.seen[s.last+statusField] {
			countIf = append(countIf, name)
		}
	}
	if uncosted != nil {
		warnings = append(warnings, "no cost is given for "+listSome(uncosted))
	}
	if permits != nil {
		warnings = append(
			warnings,
			"each request ends as it begins, so concurrency is not tried for "+listSome(permits),
		)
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
