package policy

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/weirhq/weir/internal/limit/amount"
)

// unitTable has the units that a policy knows.
type unitTable struct {
	// known has requests, the units that limits count, and the other declared units. A unit that is
	// only declared is left out if it is another spelling of a known unit.
	known map[string]struct{}
	// byStem maps the result of appendStem for a known unit to that unit.
	byStem map[string]string
}

// collectUnits fills the policy's unitTable, and warns of two spellings of one unit.
func (p *parser) collectUnits(declared *node) {
	t := unitTable{known: map[string]struct{}{}, byStem: map[string]string{}}
	add := func(unit string, at *node, isCounted bool) {
		stem := string(appendStem(nil, unit))
		earlier, isTaken := t.byStem[stem]
		if !isTaken {
			t.byStem[stem] = unit
		}
		// A limit whose unit is a misspelling of "requests" gets a separate warning.
		_, isKnown := t.known[unit]
		if !isKnown && isTaken && at != nil && (!isCounted || earlier != amount.Requests) {
			p.Warn(
				at,
				"spell them alike if they are one unit",
				"%.64q and %.64q are different units, and a cost in one charges no limit in the other",
				earlier,
				unit,
			)
		}
		if isCounted || !isTaken {
			t.known[unit] = struct{}{}
		}
	}
	add(amount.Requests, nil, true)
	for _, l := range p.policy.AllLimits() {
		add(l.Unit, p.limitNodes[l.Name], true)
	}
	for _, unit := range slices.Sorted(maps.Keys(p.policy.decimals)) {
		add(unit, declared, false)
	}
	p.policy.units = t
}

// appendStem appends a unit's name in a form that all its spellings share: in lower case, and
// without spaces, the separators _ - and ., or the s of a plural.
func appendStem(b []byte, unit string) []byte {
	// Shorter names, such as m and ms, are not each other's plural.
	const shortestPlural = 4
	start := len(b)
	for _, r := range unit {
		if !unicode.IsSpace(r) && r != '_' && r != '-' && r != '.' {
			b = utf8.AppendRune(b, unicode.ToLower(r))
		}
	}
	if len(b)-start >= shortestPlural && b[len(b)-1] == 's' {
		return b[:len(b)-1]
	}
	return b
}

// KnowsUnit reports whether the unit is requests, one that a limit counts, or one that the
// policy declares.
func (p *Policy) KnowsUnit(unit string) bool {
	if unit == amount.Requests {
		return true
	}
	_, isKnown := p.units.known[unit]
	return isKnown
}

// UnitMeant returns the known unit that differs from unit only in case, separators or a plural, or
// "" if there is none. It does not guess at typing errors, since usd and usdc, or cpu_seconds and
// gpu_seconds, are different units.
func (p *Policy) UnitMeant(unit string) string {
	var space [maxNameSize]byte
	return p.units.byStem[string(appendStem(space[:0], unit))]
}

// IsOtherSpelling reports whether unit differs from known, but only in case, separators or a
// plural.
func IsOtherSpelling(unit, known string) bool {
	return unit != known && string(appendStem(nil, unit)) == string(appendStem(nil, known))
}

// MisspelledUnit is the error for a cost in the unit Given, which would charge nothing, although
// its sender clearly meant the counted unit Meant.
type MisspelledUnit struct{ Given, Meant string }

// Error names the unit that was given, and suggests the unit that was meant.
func (e MisspelledUnit) Error() string {
	return fmt.Sprintf("no limit counts the unit %.64q; did you mean %q?", e.Given, e.Meant)
}

// IsOnlyCase reports whether Given and Meant differ only in letter case or surrounding space.
func (e MisspelledUnit) IsOnlyCase() bool {
	return strings.EqualFold(strings.TrimSpace(e.Given), strings.TrimSpace(e.Meant))
}

// budgetParts returns what a cost charges budgets, or -1 if budgets are charged the same as other
// limits.
func (p *Policy) budgetParts(c amount.Cost) (int64, error) {
	if c.ForBudgets == nil {
		return -1, nil
	}
	c.Amount = *c.ForBudgets
	return c.In(p.Decimals(c.Unit))
}

// budgetCostIn returns what the request charges a budget in that unit, given its usual cost.
func (e *Evaluation) budgetCostIn(unit string, usual int64) int64 {
	for _, c := range e.costs {
		if c.budgetParts >= 0 && c.unit == unit {
			return c.budgetParts
		}
	}
	return usual
}

// Units returns the units that the policy's limits count, other than requests.
func (p *Policy) Units() (units []string) {
	for _, l := range p.AllLimits() {
		if l.Unit != amount.Requests && !slices.Contains(units, l.Unit) {
			units = append(units, l.Unit)
		}
	}
	return units
}
