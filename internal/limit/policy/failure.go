package policy

import (
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/algorithm"
)

// FailureMode says how a limit decides requests while the store is down.
type FailureMode uint8

// These are the values of on_store_failure.
const (
	// FailLocal counts in the node's memory, against the node's emergency share.
	FailLocal FailureMode = iota
	// FailOpen admits every request.
	FailOpen
	// FailClosed denies every request.
	FailClosed
)

// String returns the mode as a policy writes it.
func (m FailureMode) String() string { return [...]string{"local", "open", "closed"}[m] }

// parseFailure reads a limit's on_store_failure and emergency_rate.
func (p *parser) parseFailure(l *Limit, s quotaSettings, fields yamlfile.Fields) {
	mode := p.Choice(fields["on_store_failure"], "on_store_failure", "local", "open", "closed")
	l.OnFailure = FailureMode(max(mode, 0))
	n := fields["emergency_rate"]
	if n == nil || l.Quota == nil {
		return
	}
	if l.OnFailure != FailLocal {
		p.Fail(
			n,
			"remove it, or use on_store_failure: local",
			"emergency_rate has no meaning for a limit that fails %s",
			l.OnFailure,
		)
		return
	}
	s.rateNode = n
	s.concurrencyNode = n
	s.burstNode = nil
	if s.kind != algorithm.Permits {
		var ok bool
		s.rate, ok = read(p, n, "emergency_rate", Rate{}, p.parseRate)
		if !ok {
			return
		}
	}
	l.Emergency = p.plainQuota(l, s)
	if l.emergencyExceedsRate() {
		p.Warn(
			n,
			"lower it: it is what each node admits",
			"emergency_rate is more than limit %q allows, so the limit's own rate takes its place",
			l.Name,
		)
	}
}

func (l *Limit) emergencyExceedsRate() bool {
	return l.Emergency.Rule.PerSecond() > l.Quota.Rule.PerSecond()
}

// EmergencyRule returns the emergency share of a rule: what each node admits by itself while the
// store is down, in a fleet of the given number of nodes. rule is one of this limit's quotas, or a
// part of one. The share follows emergency_rate if the limit has one, and is otherwise an equal
// part. Its burst fits one request, and never exceeds the rule's.
func (l *Limit) EmergencyRule(rule *algorithm.Rule, nodes int) algorithm.Rule {
	var share algorithm.Rule
	switch {
	case rule.Closed:
		return *rule
	case l.Emergency == nil:
		share = rule.Part(1, int64(nodes))
	case l.Emergency.Rule.Closed:
		return l.Emergency.Rule
	case l.Sharing != nil && l.Sharing.Pool != nil:
		share = rule.Part(int64(Whole*min(l.Emergency.Rule.PerSecond()/l.Quota.Rule.PerSecond(), 1)), Whole)
	case l.Emergency.Rule.PerSecond() < rule.PerSecond():
		share = l.Emergency.Rule
	case rule.Kind.IsBucket():
		share = *rule
		share.Limit = min(share.Limit, l.Emergency.Rule.Limit)
	default:
		share = *rule
	}
	least := min(l.oneRequest(), rule.Limit)
	if share.Limit < least {
		share.Limit = least
		share.Spare = 0
	} else if share.Limit > rule.Limit {
		share.Limit = rule.Limit
		share.Spare = 0
	}
	return share
}
