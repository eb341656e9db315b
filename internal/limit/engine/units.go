package engine

import (
	"cmp"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	// maxUnknownUnits is how many unknown units are logged and counted by name. Callers choose the
	// names, so their number must be bounded.
	maxUnknownUnits = 32
	// otherUnits is the name under which any further unknown units are counted.
	otherUnits = "(other)"
	// longestUnitShown is the most bytes of an unknown unit's name that are kept.
	longestUnitShown = 128
)

// unitChecker rejects costs in misspelled units, and logs and counts the costs in all units that
// the policy does not know. It is safe for concurrent use.
type unitChecker struct {
	events *event.Sink

	mu     sync.RWMutex
	counts map[string]*atomic.Int64
}

// add counts one cost in an unknown unit. If the cost is the first under its name, add returns that
// name and true.
func (u *unitChecker) add(unit string) (name string, isNew bool) {
	u.mu.RLock()
	count := cmp.Or(u.counts[unit], u.counts[otherUnits])
	u.mu.RUnlock()
	if count != nil {
		count.Add(1)
		return "", false
	}

	u.mu.Lock()
	defer u.mu.Unlock()
	name = strings.ToValidUTF8(strings.Clone(unit[:min(len(unit), longestUnitShown)]), "?")
	if name == otherUnits {
		// A unit that is really named "(other)" is quoted, since that name is reserved for the
		// units that do not fit in the map.
		name = `"` + name + `"`
	}
	if u.counts[name] == nil && len(u.counts) >= maxUnknownUnits {
		name = otherUnits
	}
	if u.counts == nil {
		u.counts = map[string]*atomic.Int64{}
	}
	isNew = u.counts[name] == nil
	if isNew {
		u.counts[name] = new(atomic.Int64)
	}
	u.counts[name].Add(1)
	return name, isNew
}

// list returns the counts, sorted by the unit's name.
func (u *unitChecker) list() (all []decision.UnknownUnit) {
	u.mu.RLock()
	defer u.mu.RUnlock()
	for _, unit := range slices.Sorted(maps.Keys(u.counts)) {
		all = append(all, decision.UnknownUnit{Unit: unit, Costs: u.counts[unit].Load()})
	}
	return all
}

func (p *Plan) knowsUnit(unit string) bool {
	return p.Enforced.KnowsUnit(unit) || p.Candidate.Policy != nil && p.Candidate.KnowsUnit(unit)
}

// unitMeant returns the known unit of which unit seems to be a misspelling, or an empty text.
func (p *Plan) unitMeant(unit string) string {
	if meant := p.Enforced.UnitMeant(unit); meant != "" || p.Candidate.Policy == nil {
		return meant
	}
	return p.Candidate.UnitMeant(unit)
}

// checkCosts counts the request's costs in unknown units, and returns an error for a unit that is a
// misspelling of a known unit. It marks the costs that pass as Checked, so that a call that waits
// and retries counts them once.
func (u *unitChecker) checkCosts(plan *Plan, r *decision.Request) error {
	for i := range r.Costs {
		cost := &r.Costs[i]
		if cost.Checked || cost.Unit == "" || plan.knowsUnit(cost.Unit) {
			continue
		}
		err := misspelling(cost.Unit, plan.unitMeant(cost.Unit), r.Costs)
		// An operator's question is not traffic, so it is not counted.
		if !r.TakesDigests {
			u.note(cost.Unit, err)
		}
		if err != nil {
			return err
		}
		cost.Checked = true
	}
	return nil
}

// misspelling returns the error for a cost in the unknown unit given, which resembles the known
// unit meant, or nil if the cost may pass. A caller that is renaming a unit, such as from token to
// tokens, may send the cost under both names.
func misspelling(given, meant string, costs []amount.Cost) error {
	if meant == "" {
		return nil
	}
	err := policy.MisspelledUnit{Given: given, Meant: meant}
	if !err.IsOnlyCase() && slices.ContainsFunc(costs, func(c amount.Cost) bool { return c.Unit == meant }) {
		return nil
	}
	return err
}

// note counts a cost in an unknown unit, and logs the first cost under each name. It logs a refused
// cost too, because a caller such as Envoy shows its errors to no one.
func (u *unitChecker) note(unit string, refusal error) {
	name, isNew := u.add(unit)
	if !isNew {
		return
	}
	warning := "no limit counts this unit, so a cost in it charges nothing"
	switch {
	case name == otherUnits:
		warning = "callers send too many unknown units to name; the rest are counted together"
	case refusal != nil:
		warning = "such calls are refused: " + refusal.Error()
	}
	u.events.Emit(slog.LevelWarn, event.UnknownUnit, slog.String("unit", name), slog.String("warning", warning))
}

// checkUsed checks the units of a ticket's usage as checkCosts checks those of a request. The
// ticket may come from another policy, so its own units count as known too. unitsInTicket is called
// only if the plan does not know some unit.
func (u *unitChecker) checkUsed(plan *Plan, used []amount.Cost, unitsInTicket func() []string) error {
	if !slices.ContainsFunc(used, func(c amount.Cost) bool { return !plan.knowsUnit(c.Unit) }) {
		return nil
	}
	charged := unitsInTicket()
	for _, cost := range used {
		if cost.Unit == "" || plan.knowsUnit(cost.Unit) || slices.Contains(charged, cost.Unit) {
			continue
		}
		meant := plan.unitMeant(cost.Unit)
		if i := slices.IndexFunc(
			charged,
			func(unit string) bool { return policy.IsOtherSpelling(cost.Unit, unit) },
		); i >= 0 {
			meant = charged[i]
		}
		err := misspelling(cost.Unit, meant, used)
		u.note(cost.Unit, err)
		if err != nil {
			return err
		}
	}
	return nil
}
