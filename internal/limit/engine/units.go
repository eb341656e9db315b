package engine

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	// maxUnknownUnits is how many are logged and counted by name, since callers choose the names.
	maxUnknownUnits = 32
	// otherUnits is the name under which the rest are counted.
	otherUnits = "(other)"
	// longestUnitShown is in bytes.
	longestUnitShown = 128
)

// UnknownUnit counts the costs that callers have sent in a unit that the policy did not know.
type UnknownUnit struct {
	Unit  string `json:"unit"`
	Costs int64  `json:"costs"`
}

// unknownUnits counts costs by their unit. The zero value is usable.
type unknownUnits struct {
	mu     sync.RWMutex
	counts map[string]*atomic.Int64
}

// add counts one cost, and returns the name that it is counted under if that name is new.
func (u *unknownUnits) add(unit string) (name string, isNew bool) {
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
		// The reserved name is kept for when the table is full.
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

// list returns the counts in the order of their names.
func (u *unknownUnits) list() (all []UnknownUnit) {
	u.mu.RLock()
	defer u.mu.RUnlock()
	for _, unit := range slices.Sorted(maps.Keys(u.counts)) {
		all = append(all, UnknownUnit{unit, u.counts[unit].Load()})
	}
	return all
}

func (p *Plan) knowsUnit(unit string) bool {
	return p.Enforced.KnowsUnit(unit) || p.Candidate.Policy != nil && p.Candidate.KnowsUnit(unit)
}

func (p *Plan) unitMeant(unit string) string {
	if meant := p.Enforced.UnitMeant(unit); meant != "" || p.Candidate.Policy == nil {
		return meant
	}
	return p.Candidate.UnitMeant(unit)
}

// checkUnits refuses a cost whose unit is another spelling of a known one, and counts the
// costs in other unknown units. It marks those, so that a call that waits counts them once.
func (e *Engine) checkUnits(plan *Plan, c *Call) error {
	for i := range c.Costs {
		cost := &c.Costs[i]
		if cost.Checked || cost.Unit == "" || plan.knowsUnit(cost.Unit) {
			continue
		}
		err := misspelling(cost.Unit, plan.unitMeant(cost.Unit), c.Costs)
		// An operator's question is no traffic.
		if !c.TakesDigests {
			e.countUnknownUnit(cost.Unit, err)
		}
		if err != nil {
			return err
		}
		cost.Checked = true
	}
	return nil
}

// misspelling returns the error for an unknown unit, or nil if the cost may pass. A caller
// that is renaming a unit, as from token to tokens, may send the cost under both names.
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

// countUnknownUnit logs a refusal too, since a caller such as Envoy shows its errors to no one.
func (e *Engine) countUnknownUnit(unit string, refusal error) {
	name, isNew := e.unknownUnits.add(unit)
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
	e.events.Emit(slog.LevelWarn, event.UnknownUnit, slog.String("unit", name), slog.String("warning", warning))
}

// Settle is Finish for a usage that a caller wrote, whose units it first checks as those of
// a request are. After an InvalidError the ticket is still open.
func (e *Engine) Settle(ctx context.Context, ticket string, usage Usage) (repeated bool, err error) {
	if err := e.checkUsed(ticket, usage.Used); err != nil {
		return false, InvalidError{err}
	}
	return e.Finish(ctx, ticket, usage)
}

// checkUsed takes the ticket's own units as known too, since it may be from another policy.
func (e *Engine) checkUsed(ticket string, used []amount.Cost) error {
	plan := e.current.Load()
	if !slices.ContainsFunc(used, func(c amount.Cost) bool { return !plan.knowsUnit(c.Unit) }) {
		return nil
	}
	charged := e.unitsOf(ticket)
	for _, cost := range used {
		if cost.Unit == "" || plan.knowsUnit(cost.Unit) || slices.Contains(charged, cost.Unit) {
			continue
		}
		meant := plan.unitMeant(cost.Unit)
		if i := slices.IndexFunc(charged, func(unit string) bool { return policy.Respells(cost.Unit, unit) }); i >= 0 {
			meant = charged[i]
		}
		err := misspelling(cost.Unit, meant, used)
		e.countUnknownUnit(cost.Unit, err)
		if err != nil {
			return err
		}
	}
	return nil
}

// unitsOf lists the units of a ticket's charges. It has none for a text that is no ticket.
func (e *Engine) unitsOf(text string) (units []string) {
	live, inShadow, _ := strings.Cut(text, trialMark)
	for _, part := range [...]string{live, inShadow} {
		t, _, _ := e.decodeTicket(part) // Finish reports the error
		for _, terms := range t.terms {
			units = append(units, terms.unit)
		}
	}
	return units
}
