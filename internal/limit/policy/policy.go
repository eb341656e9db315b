// Package policy reads, checks and compiles a policy, and finds the limits that
// apply to a request.
package policy

import (
	"math"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/store"
)

// BaselineName is the name under which the baseline is reported.
const BaselineName = "baseline"

// Policy is immutable once parsed, but for its lookup's rows.
type Policy struct {
	Limits []*Limit
	// Baseline is nil where there is none.
	Baseline   *Limit
	Exemptions []*Exemption
	Warnings   yamlfile.Problems
	Sources    Sources
	// Lookup is nil where there is none.
	Lookup *Lookup
	// Owner is that of the limits that name none.
	Owner string
	// Sole is nil for any policy but the simplest.
	Sole *Sole
	// Voided says which temporary exemptions do not hold, or not wholly, under this policy.
	Voided []error

	// fromCaller has the attributes that are declared to come from programs.
	fromCaller []string

	ownerless         yamlfile.Problems
	secrets           []writtenSecret
	jwksFile, keyFile *fileRef
	decimals          map[string]int
	units             unitTable
	ipv6Prefix        int
	attributes        attributeTable
	limitIndex        index
	exemptionIndex    index
	foldedIndex       *index
	timed             bool
}

// Timed reports whether any limit or exemption depends on the time.
func (p *Policy) Timed() bool { return p.timed }

// Decimals is how finely a unit is counted.
func (p *Policy) Decimals(unit string) int {
	if len(p.decimals) == 0 {
		return 0
	}
	return p.decimals[unit]
}

// Attributes lists the names that the policy reads from a request.
func (p *Policy) Attributes() []string { return p.attributes.names }

// AllLimits is Limits and then the baseline, if there is one.
func (p *Policy) AllLimits() []*Limit {
	if p.Baseline == nil {
		return p.Limits
	}
	return append(slices.Clip(p.Limits), p.Baseline)
}

// Limit is one rule.
type Limit struct {
	// What every decision reads comes first, to span few cache lines.
	Table *store.Table
	Quota *Quota
	Unit  string
	validity
	match, except conditions
	per           []attribute // ordered by name
	overrides     []override
	// CountIf lists the statuses for which the charge stands. Empty means all.
	CountIf   []StatusRange
	Decimals  int
	Shadow    bool
	ifMissing ifMissing
	// implied marks the baseline that no one wrote.
	implied bool
	// Sharing is nil for a limit that is one exact counter for each key.
	Sharing *Sharing

	OnFailure FailureMode
	// Emergency is nil unless emergency_rate is given.
	Emergency *Quota

	Name, Owner, Description string
	overrideIndex            *index
	foldedMatch              conditions
}

// NeedsFinish reports whether the limit must hear that a request has ended.
func (l *Limit) NeedsFinish() bool {
	return l.Quota.Rule.Kind == algorithm.Permits || len(l.CountIf) > 0
}

// oneRequest is the least cost, in the smallest parts of the unit.
func (l *Limit) oneRequest() int64 {
	if l.Unit != amount.Requests || l.Decimals == 0 {
		return 1
	}
	return int64(math.Pow10(l.Decimals))
}

// Quota is what a limit allows: its own, or an override's.
type Quota struct {
	Rule algorithm.Rule
	// Rate is what was written. It is zero for permits.
	Rate Rate
	// Slack is the most that leases may hold, and 0 for an exact limit.
	Slack int64
}

type override struct {
	match conditions
	quota *Quota
}

// StatusRange is a run of HTTP statuses, both ends included.
type StatusRange struct{ From, To int }

type ifMissing uint8

const (
	countByAddress ifMissing = iota
	skipLimit
	denyRequest
)

// Exemption lifts limits for the requests that it matches.
type Exemption struct {
	Name, Owner, Reason string
	// Temporary marks a Grant.
	Temporary bool
	// Uses counts the requests that it lifted a limit for, until someone takes the count.
	Uses atomic.Int64

	match conditions
	// limits is nil to lift them all.
	limits map[string]bool
	validity
}

// validity is a span of microseconds since the epoch.
type validity struct{ notBefore, expires int64 }

func always() validity { return validity{math.MinInt64, math.MaxInt64} }

func (v validity) holds(now int64) bool { return v.notBefore <= now && now < v.expires }

// Empty limits nothing.
func Empty() *Policy {
	return &Policy{Sources: Sources{TrustedProxies: []netip.Prefix{}, Attributes: []Source{}}}
}

// Named returns the limit of that name, which may be the baseline, or nil.
func (p *Policy) Named(name string) *Limit {
	all := p.AllLimits()
	if i := slices.IndexFunc(all, func(l *Limit) bool { return l.Name == name }); i >= 0 {
		return all[i]
	}
	return nil
}

// WithoutLookup is the policy for callers who bring the attributes that a row would give.
func (p *Policy) WithoutLookup() *Policy {
	bare := *p
	bare.Lookup = nil
	return &bare
}

// Per lists the attributes that tell the limit's counters apart.
func (p *Policy) Per(l *Limit) (names []string) {
	for _, a := range l.per {
		names = append(names, p.attributes.names[a])
	}
	return names
}

// IsImplied reports whether this is the baseline that no one wrote.
func (l *Limit) IsImplied() bool { return l.implied }
