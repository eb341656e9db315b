package replay

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/tools/logfile"
)

// These extra fields come last in every schema. Their indexes count from schema.extrasStart.
const (
	statusField = iota
	sampleField
	droppedField
	endUserField
	extraFields
)

// schema lists the fields that a replay reads from each line: the policies' attributes, then the
// cost columns, and then the extra fields. It also tracks which fields the logs turn out to have.
type schema struct {
	// costs has the costs that the user named, followed by those that a decision log supplies.
	costs            []CostColumns
	fields, required []string
	// attributes is how many of fields are attributes. extrasStart is the index of the first extra
	// field.
	attributes, extrasStart int
	// seen tells, for each field, whether any line has had it.
	seen []bool
	// sample is the lowest sampling rate that a decision log has declared, and dropped is how many
	// decisions it says that it dropped.
	sample  float64
	dropped int64
}

func newSchema(costs []CostColumns, policies ...*policy.Policy) *schema {
	s := &schema{costs: slices.Clone(costs), sample: 1}
	for _, p := range policies {
		for _, name := range p.Attributes() {
			if !slices.Contains(s.fields, name) {
				s.fields = append(s.fields, name)
			}
		}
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
	s.extrasStart = len(s.fields)
	s.fields = append(
		s.fields,
		"status",
		logfile.LogPrefix+"sample",
		logfile.LogPrefix+"dropped",
		logfile.LogPrefix+"from_end_user",
	)
	s.seen = make([]bool, s.extrasStart+extraFields)
	return s
}

// fill overwrites r with the request that the entry describes. It fails if a cost is invalid.
func (s *schema) fill(r *decision.Request, e *logfile.Entry) error {
	last := e.Values[s.extrasStart:]
	*r = decision.Request{
		Attributes:   r.Attributes[:0],
		Costs:        r.Costs[:0],
		Ticket:       decision.TicketIfNeeded,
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
		// Text that is not a number reads as 0, which also causes the warning about sampling.
		sample, _ := strconv.ParseFloat(last[sampleField].Text, 64)
		s.sample = min(s.sample, sample)
	}
	if last[droppedField].Present {
		dropped, _ := strconv.ParseInt(last[droppedField].Text, 10, 32) // Only a warning uses this.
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

// has reports whether any line so far has had the field.
func (s *schema) has(field string) bool {
	i := slices.Index(s.fields, field)
	return i >= 0 && s.seen[i]
}

// samplingWarnings returns warnings if a decision log was sampled or dropped decisions.
func (s *schema) samplingWarnings() (warnings []string) {
	if s.sample < 1 {
		const format = "the decision log has only %.4g%% of the admissions, so far too few requests are denied here; " +
			"record it with --decision-log-sample 100%%"
		warnings = append(warnings, fmt.Sprintf(format, 100*s.sample))
	}
	if s.dropped > 0 {
		const format = "the decision log dropped %d decisions; raise --decision-log-denials"
		warnings = append(warnings, fmt.Sprintf(format, s.dropped))
	}
	return warnings
}

// warnings lists the reasons why the replay may differ from what p would do on live traffic.
func (s *schema) warnings(p *policy.Policy) []string {
	var absent []string
	warnings := s.samplingWarnings()
	for i, name := range s.fields[:s.attributes+len(s.required)] {
		if !s.seen[i] && (i >= s.attributes || p.NeedsFromCaller(name)) {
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
		if len(l.CountIf) > 0 && !s.seen[s.extrasStart+statusField] {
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

// listSome joins the first ten names, and says how many more there are.
func listSome(names []string) string {
	const listed = 10
	if len(names) > listed {
		names = append(names[:listed:listed], fmt.Sprintf("%d more", len(names)-listed))
	}
	return strings.Join(names, ", ")
}
