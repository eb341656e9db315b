package policy

import (
	"regexp"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// Whole is the share that stands for 100%. Shares are counted in millionths.
const Whole = 1_000_000

// Sharing is how a limit is divided among tenants, classes of traffic, nodes or regions.
type Sharing struct {
	// Pool is the rule for what is left of the limit after its guarantees, which every caller may
	// spend. It is nil if there are no guarantees.
	Pool *algorithm.Rule
	// Split has each region's share in millionths. It is nil unless the limit is split.
	Split map[string]int64
	// Home names the region that decides this limit for all regions. It is empty if the limit has
	// no home region.
	Home string

	// guaranteedBy has the attributes whose values select one of the guarantees.
	guaranteedBy []attribute
	guarantees   map[string]*Guarantee
	// ordered has the guarantees in the order in which they are written.
	ordered  []*Guarantee
	reserves []reserve
	// leased says that nodes may lease parts of the limit.
	leased bool
	// The most that all nodes together may lease is given either as slackShare, in millionths of
	// the burst, or as slackAmount, a fixed amount.
	slackShare, slackAmount int64
}

// Guarantee is a part of a limit that only one tenant may spend. It is counted separately, in its
// own store table and by its own rule.
type Guarantee struct {
	Table *store.Table
	Rule  algorithm.Rule

	values []string
	rate   Rate
}

// reserve sets aside a share of a limit's burst. Only requests that match this reserve, or a
// reserve listed before it, may spend that share.
type reserve struct {
	match conditions
	share int64
}

var regionPattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$`)

// IsRegion reports whether name is a valid name for a region.
func IsRegion(name string) bool { return regionPattern.MatchString(name) }

// RegionAdvice tells a user which names IsRegion accepts.
const RegionAdvice = "use 1 to 63 letters, digits or any of . _ -, like eu-west"

// Rule returns the rule of the limit's main counter. That is the rule of the shared pool if the
// limit has guarantees, and otherwise the rule of the quota.
func (a *Applied) Rule() *algorithm.Rule {
	if s := a.Limit.Sharing; s != nil && s.Pool != nil {
		return s.Pool
	}
	return &a.Quota.Rule
}

// Tables returns the limit's own table and those of its guarantees, each with the rule that it has
// where no override applies.
func (l *Limit) Tables() map[*store.Table]*algorithm.Rule {
	tables := map[*store.Table]*algorithm.Rule{l.Table: (&Applied{Limit: l, Quota: l.Quota}).Rule()}
	if l.Sharing != nil {
		for _, g := range l.Sharing.ordered {
			tables[g.Table] = &g.Rule
		}
	}
	return tables
}

// share sets a.Own to the request's guarantee, and a.Floor to how much of the counter the request
// must leave for reserves of higher priority.
func (e *Evaluation) share(a *Applied) {
	s := a.Limit.Sharing
	if s.guarantees != nil {
		e.name = e.name[:0]
		for _, by := range s.guaranteedBy {
			e.name = appendPart(e.name, formText, e.request.values[by].text)
		}
		a.Own = s.guarantees[string(e.name)]
	}
	var above int64
	for _, r := range s.reserves {
		if e.meets(r.match) {
			break
		}
		above += r.share
	}
	if above > 0 {
		a.Floor = reserved(a.Rule(), above)
	}
}

// reserved returns share millionths of the rule's burst, rounded up.
func reserved(rule *algorithm.Rule, share int64) int64 {
	return rule.Limit - rule.Part(Whole-share, Whole).Limit
}
