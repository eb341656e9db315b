package policy

import (
	"maps"
	"slices"
	"strings"
)

// Weakenings describes each difference by which next may admit a caller that old refuses outright.
// It leaves out only the differences that are known to be safe, so a setting that it does not know
// is listed.
//
// A limit that only slows callers down refuses no one outright, and may change in any way.
// isClosedByRow reports whether a row of old's lookup sets that limit to zero. It is called only if
// the result matters.
func Weakenings(old, next *Policy, isClosedByRow func(limit string) bool) (all []string) {
	before := old.extractionFacts()
	after := next.extractionFacts()
	either := maps.Clone(before)
	maps.Copy(either, after)
	for _, key := range slices.Sorted(maps.Keys(either)) {
		// A change of ipv6_prefix is safe, since it affects only how addresses are grouped.
		if before[key] != after[key] && key != "ipv6_prefix" {
			all = append(all, key+" changes")
		}
	}
	if !keepsOutAsMany(old.Lookup, next.Lookup) {
		all = append(all, "lookup changes")
	}

	// isGate reports whether a limit is enforced and refuses some callers outright.
	isGate := func(l *Limit) bool {
		return l != nil && !l.Shadow &&
			(l.ifMissing == denyRequest || l.closesAny() || old.Lookup != nil && isClosedByRow(l.Name))
	}
	for _, c := range limitChanges(old, next) {
		switch {
		case c.old != nil && c.next == nil:
			if isGate(c.old) {
				all = append(all, "limit "+Printable(c.old.Name)+", which keeps some callers out, is removed")
			}
		case c.old != nil && !c.keepsRefusals(old.Lookup != nil) && isGate(c.old):
			all = append(all, "limit "+Printable(c.old.Name)+", which keeps some callers out, changes")
		case c.next.Name != BaselineName && !c.next.Shadow && (c.old == nil || !c.keepsScope()) && isGate(old.Baseline):
			name := Printable(c.next.Name)
			all = append(all, "limit "+name+" may take requests from the baseline, which keeps some callers out")
		}
	}
	for _, x := range newExemptions(old, next) {
		isLiftedGate := func(l *Limit) bool { return (x.limits == nil || x.limits[l.Name]) && isGate(l) }
		if slices.ContainsFunc(old.AllLimits(), isLiftedGate) {
			all = append(all, "exemption "+Printable(x.Name)+" lifts a limit that keeps some callers out")
		}
	}
	return all
}

// keepsOutAsMany reports whether the new lookup has the same rows and key as the old, and still
// denies unknown callers if the old one did.
func keepsOutAsMany(old, next *Lookup) bool {
	if old == nil || next == nil {
		return old == next
	}
	return old.Table == next.Table && old.File() == next.File() && old.By() == next.By() &&
		(next.denyUnknown || !old.denyUnknown)
}

// hasClosedPool reports whether the guarantees take the whole limit, so that all other callers are
// denied.
func (l *Limit) hasClosedPool() bool {
	return l.Sharing != nil && l.Sharing.Pool != nil && l.Sharing.Pool.Closed
}

// closesAny reports whether some caller's quota is zero.
func (l *Limit) closesAny() bool {
	return l.Quota.Rule.Closed || l.hasClosedPool() ||
		slices.ContainsFunc(l.overrides, func(o override) bool { return o.quota.Rule.Closed })
}

// keepsScope reports whether the limit applies to the same requests as before.
func (c *limitChange) keepsScope() bool {
	for _, f := range c.facts {
		switch f[0].key {
		case "rate", "burst", "max_wait", "overrides", "hold", "algorithm", "timezone", "count_if", "emergency_rate",
			"accuracy", "guarantee", "reserve", "regions", "on_store_failure", "owner", "description":
		case "unit":
			if c.old.Unit != c.next.Unit {
				return false
			}
		case "if_missing":
			if c.old.ifMissing == skipLimit || c.next.ifMissing == skipLimit {
				return false
			}
		default:
			return false
		}
	}
	return true
}

// keepsRefusals reports whether the limit still refuses every caller that it refused outright.
// hasRows says that the old policy has a lookup.
func (c *limitChange) keepsRefusals(hasRows bool) bool {
	old := c.old
	next := c.next
	switch {
	case !c.keepsScope(),
		old.ifMissing == denyRequest && next.ifMissing != denyRequest,
		old.OnFailure != next.OnFailure && next.OnFailure == FailOpen:
		return false
	case hasRows && old.Quota.Rule.Kind != next.Quota.Rule.Kind:
		return false // A row's quota is ignored if it does not suit the new algorithm.
	case !old.closesAny():
		return true
	case old.Quota.Rule.Closed && !next.Quota.Rule.Closed:
		return false
	case old.hasClosedPool() && (!next.hasClosedPool() || c.changes("guarantee")):
		return false
	}
	return slices.EqualFunc(old.overrides, next.overrides, func(a, b override) bool {
		return a.match.fullText() == b.match.fullText() && (b.quota.Rule.Closed || !a.quota.Rule.Closed)
	})
}

// changes reports whether the setting with that key has changed.
func (c *limitChange) changes(key string) bool {
	return slices.ContainsFunc(c.facts, func(f [2]fact) bool { return f[0].key == key })
}

// newExemptions returns the exemptions of next that old does not have on the same terms.
func newExemptions(old, next *Policy) []*Exemption {
	terms := func(x *Exemption) string {
		limits := slices.Sorted(maps.Keys(x.limits))
		return strings.Join(append(limits, textIf(x.limits == nil, "all"), x.match.fullText(), x.span()), "\n")
	}
	had := map[string]bool{}
	for _, x := range old.Exemptions {
		had[terms(x)] = true
	}
	return slices.DeleteFunc(slices.Clone(next.Exemptions), func(x *Exemption) bool { return had[terms(x)] })
}

// ClosedByRows returns, as a set of names, the limits that some row sets to zero.
func (l *Lookup) ClosedByRows() map[string]bool {
	closed := map[string]bool{}
	for rows := l.rows.Load(); rows != nil; rows = rows.base {
		for name, quotas := range rows.quotas {
			closed[name] = closed[name] ||
				slices.ContainsFunc(quotas, func(q *Quota) bool { return q != nil && q.Rule.Closed })
		}
	}
	return closed
}
