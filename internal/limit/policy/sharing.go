package policy

import (
	"regexp"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// Whole is 100% as a share, which counts millionths.
const Whole = 1_000_000

// Sharing is how a limit is divided among tenants, classes of traffic, nodes or regions.
type Sharing struct {
	// Pool is what the guarantees leave, or nil if there are none.
	Pool *algorithm.Rule
	// Split has each region's share, or is nil.
	Split map[string]int64
	// Home is the region that decides, or empty.
	Home string

	guaranteedBy []attribute
	guarantees   map[string]*Guarantee
	// ordered has the guarantees as they are written.
	ordered  []*Guarantee
	reserves []reserve
	// The most that leases may hold is a share of the burst, or else an amount.
	leased                  bool
	slackShare, slackAmount int64
}

// Guarantee is a part of a limit that only one tenant may spend.
type Guarantee struct {
	Table *store.Table
	Rule  algorithm.Rule

	values []string
	rate   Rate
}

type reserve struct {
	match conditions
	share int64
}

var regionPattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$`)

// IsRegion reports whether the text can name a region.
func IsRegion(name string) bool { return regionPattern.MatchString(name) }

// RegionAdvice says what can.
const RegionAdvice = "use 1 to 63 letters, digits or any of . _ -, like eu-west"

// Rule is that of the limit's own counter.
func (a *Applied) Rule() *algorithm.Rule {
	if s := a.Limit.Sharing; s != nil && s.Pool != nil {
		return s.Pool
	}
	return &a.Quota.Rule
}

// Tables has the limit's own and those of its guarantees, each with its rule where no override applies.
func (l *Limit) Tables() map[*store.Table]*algorithm.Rule {
	tables := map[*store.Table]*algorithm.Rule{l.Table: (&Applied{Limit: l, Quota: l.Quota}).Rule()}
	if l.Sharing != nil {
		for _, g := range l.Sharing.ordered {
			tables[g.Table] = &g.Rule
		}
	}
	return tables
}

// share finds the request's guarantee, and how much it must leave to the reserves above it.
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

// reserved is that share of the burst, rounded up.
func reserved(rule *algorithm.Rule, share int64) int64 {
	return rule.Limit - rule.Part(Whole-share, Whole).Limit
}
