package policy

import (
	"cmp"
	"slices"

	"github.com/weirhq/weir/internal/limit/algorithm"
)

// BudgetReset describes a budget whose usage a change of policy would forget, for all its keys or
// for some.
type BudgetReset struct {
	// Limit is the budget's name before the change.
	Limit string `json:"limit"`
	// Why is the cause, as a clause such as "its unit changes".
	Why string `json:"why"`
}

// String returns a sentence that names the budget and the cause.
func (a BudgetReset) String() string {
	return "budget " + Printable(a.Limit) + " starts afresh, since " + a.Why
}

// BudgetResets returns the budgets of old whose usage does not carry over into next. old may be
// nil.
func BudgetResets(old, next *Policy) (all []BudgetReset) {
	if old == nil {
		return nil
	}
	for _, c := range limitChangesWithUsage(old, next) {
		if c.resetsBudget {
			all = append(all, BudgetReset{c.old.Name, c.loss.why})
		}
	}
	return all
}

// loss says why a change of policy forgets a limit's usage. It is zero if all usage is kept.
type loss struct {
	why string
	// whose describes the keys that lose their usage. It is empty if all of them do.
	whose string
}

func (l loss) String() string {
	if l.why == "" {
		return "counters kept"
	}
	return "counters start afresh" + textIf(l.whose != "", " for "+l.whose)
}

// usageChange is a limitChange with its effect on the limit's usage. The limit itself may be
// unchanged, if another setting changes its keys.
type usageChange struct {
	limitChange
	loss         loss
	resetsBudget bool
}

// limitChangesWithUsage is like limitChanges, but says what usage each change loses, and includes
// unchanged limits that lose usage.
func limitChangesWithUsage(old, next *Policy) (changes []usageChange) {
	touched := map[string]bool{}
	// added is the name of the first new budget. A removed budget may have been renamed to it.
	added := ""
	for _, c := range limitChanges(old, next) {
		changes = append(changes, usageChange{limitChange: c})
		touched[cmp.Or(c.old, c.next).Name] = true
		if c.old == nil && next.isBudget(c.next) {
			added = cmp.Or(added, c.next.Name)
		}
	}
	successors := map[string]*Limit{}
	for _, l := range next.AllLimits() {
		successors[l.Name] = l
	}
	for _, l := range old.AllLimits() {
		if !touched[l.Name] && !l.implied {
			changes = append(changes, usageChange{limitChange: limitChange{old: l, next: successors[l.Name]}})
		}
	}
	keys := keyChanges{old: old, next: next, before: old.extractionFacts(), after: next.extractionFacts()}
	for i := range changes {
		c := &changes[i]
		switch {
		case c.old == nil:
		case c.next != nil:
			c.loss = counterLoss(old, next, c.old, c.next)
			if c.loss.why == "" {
				c.loss = keys.loss(c.old, c.next)
			}
			c.resetsBudget = c.loss.why != "" && old.isBudget(c.old)
		case old.isBudget(c.old) && added != "":
			c.loss = loss{why: "it is removed, and " + Printable(added) + " is added in its place"}
			c.resetsBudget = true
		}
	}
	return slices.DeleteFunc(changes, func(c usageChange) bool {
		return c.old != nil && c.next != nil && c.facts == nil && c.loss.why == ""
	})
}

// isBudget reports whether any quota of the limit is a budget. That includes a limit of zero which
// an override or a row of the lookup may raise.
func (p *Policy) isBudget(l *Limit) bool {
	raised := l.Quota.Rule
	raised.Closed = false
	return l.Quota.Rule.IsBudget() || p.Lookup != nil && raised.IsBudget() ||
		slices.ContainsFunc(l.overrides, func(o override) bool { return o.quota.Rule.IsBudget() })
}

// Predecessors returns, by name, the limits of old whose table changes in next, and whose usage
// carries over into the new table.
func Predecessors(old, next *Policy) map[string]*Limit {
	found := map[string]*Limit{}
	for _, c := range limitChanges(old, next) {
		if c.old != nil && c.next != nil && c.old.Table.ID != c.next.Table.ID &&
			counterLoss(old, next, c.old, c.next).why == "" {
			found[c.old.Name] = c.old
		}
	}
	return found
}

// counterLoss says why usage does not carry over when the limit changes from one definition to the
// other. It must agree with the rule by which nodes carry usage between tables.
func counterLoss(old, next *Policy, from, to *Limit) loss {
	before := cmp.Or(from.Sharing, &Sharing{})
	after := cmp.Or(to.Sharing, &Sharing{})
	a := &from.Quota.Rule
	b := &to.Quota.Rule
	switch {
	case !slices.Equal(old.Per(from), next.Per(to)):
		return loss{why: "its per changes"}
	case from.Unit != to.Unit:
		return loss{why: "its unit changes"}
	case before.Home != after.Home:
		return loss{why: "its home region changes"}
	case from.Table.ID == to.Table.ID:
	case before.Split != nil || after.Split != nil:
		return loss{why: "it is split between regions, and its algorithm, period, timezone or decimals change"}
	case b.Continues(a):
	case a.Kind.IsWindow() && !b.Kind.IsWindow():
		return loss{why: "it becomes a " + b.Kind.String()}
	case b.Kind != algorithm.Permits && b.Period < a.Period:
		return loss{why: "its period gets shorter"}
	default:
		return loss{why: "its algorithm, period or decimals change"}
	}
	return loss{}
}

// keyChanges finds the changes between two policies that give a caller a different key, although
// the limit's per is unchanged.
type keyChanges struct {
	old, next *Policy
	// before and after hold how the old and the next policy turn a request into attributes, as
	// extractionFacts returns it.
	before, after map[string]string
}

func (k *keyChanges) differ(fact string) bool { return k.before[fact] != k.after[fact] }

// loss says which callers get a different key, and why. The two limits must have the same per.
func (k *keyChanges) loss(from, to *Limit) (partial loss) {
	per := k.old.Per(from)
	for i, name := range per {
		a := from.per[i]
		b := to.per[i]
		before := k.old.attributes.spellings[a]
		after := k.next.attributes.spellings[b]
		shown := Printable(name)
		whose := "callers whose " + shown + " changes with that"
		mayComeFromRow := !isBuiltIn(name) && name != attributeRegion &&
			(k.old.Lookup.mayGive(name) || k.next.Lookup.mayGive(name))
		switch {
		case before.secret != after.secret:
			return loss{why: shown + " changes whether it is secret"}
		case before.lowercase != after.lowercase:
			partial = loss{shown + " changes whether it is lowercase", "values of " + shown + " with a capital letter"}
		case k.differ("attribute "+shown) || from.match.capture(a) != to.match.capture(b):
			partial = loss{shown + " comes from another source", whose}
		case k.differ("trusted_proxies") && k.old.isFromProxy(name):
			partial = loss{"trusted_proxies changes", whose}
		case mayComeFromRow && k.lookupDiffers():
			partial = loss{"the lookup, which may give " + shown + ", changes", whose}
		}
	}
	// The client's address stands in for an attribute that a request lacks.
	byAddress := slices.Contains(per, attributeIP) ||
		len(per) > 0 && from.ifMissing == countByAddress && to.ifMissing == countByAddress
	switch {
	case partial.why != "" || !byAddress:
	case k.differ("ipv6_prefix"):
		partial = loss{"ipv6_prefix changes", "IPv6 callers that are counted by address"}
	case k.differ("trusted_proxies"):
		partial = loss{"trusted_proxies changes", "callers behind a proxy that are counted by address"}
	case k.differ("attribute " + attributeIP):
		partial = loss{"ip comes from another source", "callers that are counted by address"}
	}
	return partial
}

// lookupDiffers reports whether the lookup's source of rows, or the attribute that finds a row,
// changes.
func (k *keyChanges) lookupDiffers() bool {
	a := k.old.Lookup
	b := k.next.Lookup
	if a == nil || b == nil {
		return a != b
	}
	return a.Table != b.Table || a.File() != b.File() || a.By() != b.By() || k.differ("attribute "+Printable(a.By()))
}

// mayGive reports whether a row could supply the attribute. It ignores the current columns, since
// the rows can gain a column at any time. l may be nil.
func (l *Lookup) mayGive(name string) bool { return l != nil && l.By() != name }

func (p *Policy) isFromProxy(name string) bool {
	return slices.ContainsFunc(p.Sources.Attributes, func(s Source) bool { return s.Name == name && s.FromProxy })
}
