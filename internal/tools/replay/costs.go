package replay

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/tools/logfile"
)

// CostColumns names the fields whose sum is a request's cost in a unit.
type CostColumns struct {
	Unit    string
	Columns []string
}

// ParseCosts parses the values of the --cost flag, such as "tokens=Input+Output". It fails if a
// value is malformed, or a unit is given twice.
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

// checkCosts returns an error if a cost's unit is a misspelling of a unit in the policies. It
// returns a warning for any other unit that no policy uses.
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

// sum adds up the cost's columns, which come first in values. An absent column counts as 0. If all
// are absent, carried is false, and the request has no cost in this unit.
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
