package policy

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
)

const (
	defaultMaxWait = second
	defaultHold    = 60 * second
)

// quotaSettings are a limit's algorithm and numbers as written. An override or a row makes its
// quota from a changed copy.
type quotaSettings struct {
	kind algorithm.Kind
	rate Rate
	// span is the max_wait setting of a leaky bucket, or the hold setting of a concurrency limit,
	// in microseconds.
	span int64
	zone *time.Location
	// These YAML nodes are parsed again for each quota, and give the position of its errors.
	rateNode, burstNode, concurrencyNode *node
}

// parseSettings reads a limit's algorithm and numbers. ok is false if no quota can be made from
// them.
func (p *parser) parseSettings(l *Limit, n *node, fields yamlfile.Fields) (s quotaSettings, ok bool) {
	s = quotaSettings{
		rateNode:        fields["rate"],
		burstNode:       fields["burst"],
		concurrencyNode: fields["concurrency"],
		zone:            p.parseZone(fields["timezone"]),
	}
	kinds := algorithm.RateKinds()
	var names []string
	for _, kind := range kinds {
		names = append(names, kind.String())
	}
	chosen := p.Choice(fields["algorithm"], "algorithm", names...)
	maxWait := p.span(fields["max_wait"], "max_wait", defaultMaxWait)
	hold := p.span(fields["hold"], "hold", defaultHold)

	switch {
	case s.rateNode != nil && s.concurrencyNode != nil:
		p.Fail(s.concurrencyNode, "split it into two limits", "a limit has a rate or a concurrency, not both")
		return quotaSettings{}, false
	case s.concurrencyNode != nil:
		s.kind = algorithm.Permits
		s.span = hold
		if hold == 0 {
			p.Fail(fields["hold"], "write how long a call may take, like 60s", "hold cannot be zero")
		}
	case s.rateNode == nil:
		p.Fail(n, "add rate: 60/min or concurrency: 3", "limit %q has neither a rate nor a concurrency", l.Name)
		return quotaSettings{}, false
	default:
		s.rate, ok = p.rate(s.rateNode)
		switch {
		case chosen >= 0:
			s.kind = kinds[chosen]
		case !ok || fields["algorithm"] != nil:
			return quotaSettings{}, false
		case s.rate.Period < day:
			s.kind = algorithm.TokenBucket
		default:
			s.kind = algorithm.FixedWindow
		}
		s.span = maxWait
	}
	p.refuseStrayKeys(s, fields)
	return s, ok || s.kind == algorithm.Permits
}

// refuseStrayKeys records a problem for each key that would have no effect on this kind of limit.
func (p *parser) refuseStrayKeys(s quotaSettings, fields yamlfile.Fields) {
	isRate := s.kind != algorithm.Permits
	isCalendar := s.kind == algorithm.FixedWindow && (s.rate.calendar != algorithm.Epoch || s.rate.Period == 0)
	keys := []struct {
		name, needs string
		fits        bool
	}{
		{"burst", "algorithm: token_bucket or leaky_bucket", s.kind.IsBucket()},
		{"max_wait", "algorithm: leaky_bucket", s.kind == algorithm.LeakyBucket},
		{"timezone", "a fixed_window of one day, week or month", isCalendar},
		{"hold", "concurrency", !isRate},
		{"concurrency", "a limit with concurrency", !isRate},
		{"rate", "a limit with a rate", isRate},
		{"algorithm", "a rate", isRate},
		{"unit", "a rate", isRate},
		{"count_if", "a rate", isRate},
	}
	for _, key := range keys {
		if n := fields[key.name]; n != nil && !key.fits {
			p.Fail(n, "remove it, or use "+key.needs, "%s has no meaning for this %s limit", key.name, s.kind)
		}
	}
}

func (p *parser) parseOverride(l *Limit, s quotaSettings, n *node) (o override) {
	fields := p.Fields(n, "an override", "match", "rate", "burst", "concurrency")
	o.match = p.parseTrustedConditions(fields["match"], "its own quota")
	if fields["match"] == nil || len(fields) < 2 {
		p.Fail(
			n,
			"write it like {match: {plan: pro}, rate: 600/min}",
			"an override needs a match, and a rate, burst or concurrency",
		)
	}
	for _, c := range o.match {
		if s.kind.IsBucket() && fields["rate"] != nil && (c.name == attributePath || c.name == attributeMethod) &&
			!slices.Contains(l.per, c.attribute) {
			p.Warn(
				n,
				"make it a limit of its own",
				"a bucket drains at the rate of its last charge, "+
					"so one request with this %s sets the rate for the others",
				c.name,
			)
		}
	}
	o.quota = p.changeQuota(l, s, fields)
	return o
}

// changeQuota returns the limit's quota with the rate, burst or concurrency in fields in place of
// its own. It returns nil if the new rate or the limit itself is invalid.
func (p *parser) changeQuota(l *Limit, s quotaSettings, fields yamlfile.Fields) *Quota {
	base := s.rate
	ok := true
	if fields["rate"] != nil {
		s.rateNode = fields["rate"]
		s.rate, ok = p.rate(s.rateNode)
	}
	if !ok || l.Quota == nil {
		return nil
	}
	if at := cmp.Or(fields["rate"], fields["burst"]); at != nil && l.Sharing != nil && l.Sharing.Pool != nil {
		p.Fail(
			at,
			"make it a limit of its own",
			"a limit with a guarantee has one rate and one burst, which the guarantees divide",
		)
	}
	p.refuseStrayKeys(s, fields)
	if !s.kind.IsBucket() && s.kind != algorithm.Permits {
		if s.rate.Period != base.Period && s.rate.Amount.Digits != 0 {
			p.Fail(
				s.rateNode,
				"write its rate for each "+base.periodWords(),
				"an override cannot change a window's period",
			)
		}
		s.rate.Period = base.Period
		s.rate.calendar = base.calendar
	}
	s.burstNode = cmp.Or(fields["burst"], s.burstNode)
	s.concurrencyNode = cmp.Or(fields["concurrency"], s.concurrencyNode)
	q := p.newQuota(l, s)
	if fields["rate"] != nil && fields["burst"] == nil && s.burstNode != nil {
		p.warnOfInheritedBurst(l, q, fields["rate"])
	}
	return q
}

// warnOfInheritedBurst warns of a quota that keeps the limit's burst, but whose rate is far above
// both that burst and the limit's rate. Its callers could use the rate only with evenly spaced
// requests.
func (p *parser) warnOfInheritedBurst(l *Limit, q *Quota, at *node) {
	const far = 5
	if !q.Rule.Kind.IsBucket() || q.Rule.Closed || q.Rule.Den == 0 {
		return
	}
	raised, _ := q.Rule.Drained(l.Quota.Rate.Period)
	if float64(raised) >= far*float64(q.Rule.Limit) && q.Rule.PerSecond() >= far*l.Quota.Rule.PerSecond()*(1-1e-9) {
		p.Warn(
			at,
			"give it a burst of its own, or repeat the limit's if that is meant",
			"the rate %s keeps the burst of %s that limit %q has for %s",
			q.Rate,
			l.inUnits(q.Rule.Limit),
			l.Name,
			l.Quota.Rate,
		)
	}
}

// newQuota makes a quota from the settings, and checks it against the limit's settings for leases
// and regions.
func (p *parser) newQuota(l *Limit, s quotaSettings) *Quota {
	q := p.plainQuota(l, s)
	p.fitSharing(l, q, cmp.Or(s.burstNode, s.rateNode, s.concurrencyNode))
	return q
}

// plainQuota is like newQuota, but ignores the limit's settings for leases and regions.
func (p *parser) plainQuota(l *Limit, s quotaSettings) *Quota {
	q := &Quota{Rate: s.rate}
	switch {
	case s.kind == algorithm.Permits:
		q.Rule = permitsRule(p.quantity(s.concurrencyNode, "concurrency", 0), s.span)
	case s.kind.IsBucket():
		q.Rule = p.bucketRule(l, s)
	default:
		q.Rule = p.windowRule(l, s)
	}
	return q
}

// permitsRule returns the rule of a concurrency limit. hold is how long a permit lasts without a
// renewal, in microseconds.
func permitsRule(permits, hold int64) algorithm.Rule {
	return algorithm.Rule{Kind: algorithm.Permits, Closed: permits == 0, Limit: permits, Period: hold}
}

const rateNotCountable = "the rate is too large or too fine to count exactly"

// newBucket returns the rule of a bucket that drains at the rate and has no burst yet, for a unit
// with that many decimals. ok is false if the rate cannot be counted exactly.
func newBucket(kind algorithm.Kind, rate Rate, decimals int) (rule algorithm.Rule, ok bool) {
	// A fraction such as 0.2/s becomes 2 for each 10 s.
	extra := max(rate.Amount.Decimals-decimals, 0)
	n, err := rate.Amount.In(decimals + extra)
	if err != nil || float64(rate.Period)*math.Pow10(extra) > algorithm.MaxAmount {
		return algorithm.Rule{Kind: kind}, false
	}
	return algorithm.NewBucket(kind, n, rate.Period*int64(math.Pow10(extra))), true
}

func (p *parser) bucketRule(l *Limit, s quotaSettings) algorithm.Rule {
	rule, ok := newBucket(s.kind, s.rate, l.Decimals)
	if !ok {
		p.Fail(s.rateNode, "use a smaller number, or fewer decimals", rateNotCountable)
		return rule
	}
	switch {
	case s.burstNode != nil:
		rule.Limit = p.quantity(s.burstNode, "burst", l.Decimals)
		if rule.Limit == 0 && !rule.Closed {
			p.Fail(s.burstNode, "write burst: 1 for no burst, or rate: 0/s to deny all", "burst must be more than zero")
		} else if rule.Limit >= rule.Ceiling && !rule.Closed {
			p.Fail(
				s.burstNode,
				"lower the burst or raise the rate",
				"this burst would take more than 50 years to refill",
			)
		}
	case !rule.Closed:
		rule.Limit, rule.Spare = rule.Drained(s.rate.Period)
		if rule.Limit < l.oneRequest() {
			rule.Limit = l.oneRequest()
			rule.Spare = 0
		}
	}
	if s.kind == algorithm.LeakyBucket {
		// A leaky bucket's burst is the largest cost of one request, and a cost has no fraction.
		rule.Spare = 0
		rule.Period = s.span
	}
	return rule
}

func (p *parser) windowRule(l *Limit, s quotaSettings) algorithm.Rule {
	n, err := s.rate.Amount.In(l.Decimals)
	if err != nil {
		p.Fail(
			s.rateNode,
			"use a longer period, like 1/5s for 0.2/s, or give the unit decimals under units",
			"a window cannot count %s: it %v",
			s.rate.Amount,
			err,
		)
	}
	if s.kind == algorithm.SlidingLog && l.Unit == amount.Requests && s.rate.Amount.Float() > algorithm.MaxLogEntries {
		p.Fail(
			s.rateNode,
			"use algorithm: sliding_window",
			"a sliding_log holds at most 10,000 requests a period, since trimming a huge log stalls Redis",
		)
	}
	rule := algorithm.Rule{Kind: s.kind, Closed: n == 0, Limit: n, Period: s.rate.Period}
	if s.kind == algorithm.FixedWindow && s.rate.calendar != algorithm.Epoch {
		rule.Calendar = s.rate.calendar
		rule.Zone = s.zone
	}
	return rule
}

// read parses the text of a node with parse. For an absent or invalid value it returns fallback and
// false, and for an invalid one it also records a problem.
func read[T any](p *parser, n *node, what string, fallback T, parse func(string) (T, *valueError)) (value T, ok bool) {
	text, ok := p.Text(n, what)
	if !ok {
		return fallback, false
	}
	value, wrong := parse(text)
	if wrong != nil {
		p.Fail(n, wrong.suggestion, "%s: %s", what, wrong.message)
		return fallback, false
	}
	return value, true
}

func (p *parser) rate(n *node) (Rate, bool) { return read(p, n, "rate", Rate{}, p.parseRate) }

// span reads a length of time in microseconds, or returns fallback.
func (p *parser) span(n *node, what string, fallback int64) int64 {
	unit, _ := read(p, n, what, timeUnit{length: fallback}, p.parseSpan)
	return unit.length
}

// quantity reads a number, in the smallest parts of a unit with that many decimals. It returns 1
// for an absent or invalid number.
func (p *parser) quantity(n *node, what string, decimals int) int64 {
	value, _ := read(p, n, what, 1, func(text string) (int64, *valueError) {
		quantity, wrong := parseQuantity(text)
		if wrong != nil {
			return 0, wrong
		}
		scaled, err := quantity.In(decimals)
		if err != nil {
			return 0, &valueError{fmt.Sprintf("%s %v", text, err), "round it"}
		}
		return scaled, nil
	})
	return value
}

func (p *parser) parseZone(n *node) *time.Location {
	zone, _ := read(p, n, "timezone", time.UTC, func(name string) (*time.Location, *valueError) {
		if p.zones[name] == nil {
			zone, err := time.LoadLocation(name)
			// The time zone "Local" is refused, since it would differ from node to node.
			if err != nil || name == "Local" {
				return nil, &valueError{
					fmt.Sprintf("unknown zone %.64q", name),
					"use an IANA name, like Asia/Shanghai or UTC",
				}
			}
			p.zones[name] = zone
		}
		return p.zones[name], nil
	})
	return zone
}
