package policy

import (
	"maps"
	"slices"

	"github.com/weirhq/weir/internal/limit/algorithm"
)

// longQuota is a period in microseconds. Recounted includes an unchanged limit that shares requests
// with a changed limit only if it is a fixed window at least this long.
const longQuota = 3600 * second

// Recounted returns, as a set of names, the limits of next that need counters of their own while
// next runs in shadow beside old, because they would count differently.
//
// That is true of a changed limit, and also of any limit that shares requests with one. Of the
// latter, Recounted includes only long fixed windows: a second counter for a fast limit would admit
// different requests from the same flood, and report differences that are not real.
func Recounted(old, next *Policy) map[string]bool {
	names := exemptionChanges(old, next)
	var causes []*Limit
	for _, c := range limitChanges(old, next) {
		counts := c.old == nil || c.next == nil || c.hasEffect(affectsCounting, affectsRate, affectsRegions)
		if counts && c.next != nil {
			names[c.next.Name] = true
		}
		if counts || c.old.Shadow != c.next.Shadow {
			causes = append(causes, c.old, c.next)
		}
	}
	var quotas []*Limit
	for _, l := range next.Limits {
		rule := &l.Quota.Rule
		if names[l.Name] {
			causes = append(causes, l)
		} else if rule.Kind == algorithm.FixedWindow && rule.Period >= longQuota {
			quotas = append(quotas, l)
		}
	}
	for i := 0; i < len(causes); i++ {
		if cause := causes[i]; cause != nil && !cause.Shadow && cause.Name != BaselineName {
			quotas = slices.DeleteFunc(quotas, func(l *Limit) bool {
				names[l.Name] = cause.match.mayOverlap(l.match)
				if names[l.Name] {
					causes = append(causes, l)
				}
				return names[l.Name]
			})
		}
	}
	return names
}

// exemptionChanges returns, as a set of names, the limits whose exemptions differ between the
// policies. It has every limit of next if the lookup differs.
func exemptionChanges(old, next *Policy) map[string]bool {
	inOne := map[string]*Exemption{}
	for _, x := range slices.Concat(old.Exemptions, next.Exemptions) {
		key := x.Name + "\x00" + x.text()
		if inOne[key] == nil {
			inOne[key] = x
		} else {
			delete(inOne, key)
		}
	}
	names := map[string]bool{}
	all := old.lookupText() != next.lookupText()
	for _, x := range inOne {
		all = all || x.limits == nil
		maps.Copy(names, x.limits)
	}
	for _, l := range next.AllLimits() {
		names[l.Name] = names[l.Name] || all
	}
	return names
}

// ChangedLimits returns the limits of next that are new, or that count or admit differently than in
// old. It leaves out the default baseline.
func ChangedLimits(old, next *Policy) (limits []*Limit) {
	for _, c := range limitChanges(old, next) {
		if c.next != nil && !c.next.implied && (c.old == nil || c.hasEffect(affectsCounting, affectsRate)) {
			limits = append(limits, c.next)
		}
	}
	return limits
}
