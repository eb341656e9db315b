package policy

import (
	"cmp"
	"fmt"
	"maps"
	"math/big"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// defaultSlackShare is the default max_error: 5% of the burst.
	defaultSlackShare = Whole / 20
	maxRegions        = 16
)

// parsePercent parses a percentage such as 2.5% into millionths.
func parsePercent(text string) (int64, *valueError) {
	number, isPercent := strings.CutSuffix(strings.TrimSpace(text), "%")
	percent, wrong := parseQuantity(number)
	share, err := percent.In(4)
	if !isPercent || wrong != nil || err != nil || share <= 0 || share > Whole {
		return 0, &valueError{
			fmt.Sprintf("%.64q is not a percentage", text),
			"write it like 30% or 2.5%: above 0, and at most 100",
		}
	}
	return share, nil
}

// percentWords writes a share in millionths as a percentage.
func percentWords(share int64) string {
	return amount.Decimal{Digits: share, Decimals: 4}.String() + "%"
}

// parseSharing reads a limit's accuracy, reserves and regions, and sets l.Sharing if the limit
// needs it. It runs before the limit's quotas are made, since each is checked against these
// settings.
func (p *parser) parseSharing(l *Limit, kind algorithm.Kind, fields yamlfile.Fields) {
	accuracy := p.Choice(fields["accuracy"], "accuracy", "exact", "leased")
	s := &Sharing{leased: accuracy == 1}
	misspelled := accuracy < 0 && fields["accuracy"] != nil
	if !misspelled {
		p.parseMaxError(l, s, fields["max_error"])
	}
	p.parseReserves(s, fields["reserve"])
	p.parseRegions(s, fields["regions"])
	isBucket := kind == algorithm.TokenBucket
	for _, key := range []string{"guarantee", "reserve"} {
		if n := fields[key]; n != nil && (!isBucket || s.leased || s.Split != nil) {
			p.Fail(
				n,
				"use algorithm: token_bucket, with no accuracy: leased and no split between regions",
				"%s needs one exact token bucket",
				key,
			)
		}
	}
	switch {
	case s.leased && !isBucket:
		p.Fail(
			fields["accuracy"],
			"use algorithm: token_bucket, or accuracy: exact",
			"a %s limit cannot be leased",
			kind,
		)
	case s.leased && (s.Split != nil || s.Home != ""):
		p.Fail(fields["accuracy"], "use accuracy: exact", "a limit that regions share cannot be leased")
	case s.Split != nil && !isBucket && kind != algorithm.FixedWindow:
		p.Fail(
			fields["regions"],
			"use a token_bucket or a fixed_window, or mode: home",
			"a %s limit cannot be split",
			kind,
		)
	case s.leased && fields["count_if"] != nil:
		p.Warn(
			fields["accuracy"],
			"remove one of them",
			"a request with a ticket is decided exactly, and count_if gives each one",
		)
	}
	if s.leased || s.reserves != nil || s.Split != nil || s.Home != "" || fields["guarantee"] != nil {
		l.Sharing = s
	}
}

func (p *parser) parseMaxError(l *Limit, s *Sharing, n *node) {
	switch {
	case n == nil:
		s.slackShare = defaultSlackShare
	case !s.leased:
		p.Fail(n, "remove it, or add accuracy: leased", "max_error has no meaning for an exact limit")
	case strings.Contains(n.Value, "%"):
		s.slackShare, _ = read(p, n, "max_error", 0, parsePercent)
	case strings.HasPrefix(n.Value, "0.") && l.Decimals == 0:
		p.Fail(
			n,
			"write a share of the burst like 5%",
			"max_error %.64s is less than one of the limit's units",
			n.Value,
		)
	default:
		s.slackAmount = p.quantity(n, "max_error", l.Decimals)
	}
}

func (p *parser) parseReserves(s *Sharing, n *node) {
	for _, item := range p.Items(n) {
		fields := p.Fields(item, "a reserve", "match", "share")
		r := reserve{match: p.parseTrustedConditions(fields["match"], "to use a reserve")}
		r.share, _ = read(p, fields["share"], "share", 0, parsePercent)
		if len(r.match) == 0 || fields["share"] == nil {
			p.Fail(item, "write it like {match: {plan: paid}, share: 30%}", "a reserve needs a match and a share")
		}
		s.reserves = append(s.reserves, r)
		if s.reservedShare() > Whole {
			p.Fail(item, "lower them", "the reserves add up to more than 100%%")
		}
	}
}

func (s *Sharing) reservedShare() (sum int64) {
	for _, r := range s.reserves {
		sum += r.share
	}
	return sum
}

func (p *parser) parseRegions(s *Sharing, n *node) {
	fields := p.Fields(n, "regions", "mode", "shares", "home")
	mode := p.Choice(fields["mode"], "mode", "independent", "split", "home")
	const splitMode, homeMode = 1, 2
	isModeMisspelled := mode < 0 && fields["mode"] != nil
	checkPair := func(key string, itsMode int, example string) {
		isGiven := fields[key] != nil
		if isGiven != (mode == itsMode) && !isModeMisspelled {
			p.Fail(cmp.Or(fields[key], n), "write it like "+example, "%s and its mode go together", key)
		}
	}
	checkPair("shares", splitMode, "{mode: split, shares: {eu: 60%, us: 40%}}")
	checkPair("home", homeMode, "{mode: home, home: eu}")
	if home, ok := p.Text(fields["home"], "home"); ok && p.checkRegion(fields["home"]) {
		s.Home = home
	}
	if fields["shares"] == nil {
		return
	}
	s.Split = map[string]int64{}
	sum := int64(0)
	allRead := true
	for _, pair := range p.Pairs(fields["shares"], "shares") {
		p.checkRegion(pair.Key)
		share, ok := read(p, pair.Value, "a share", 0, parsePercent)
		s.Split[pair.Key.Value] = share
		sum += share
		allRead = allRead && ok
	}
	// Thirds cannot be written exactly, so up to 1% may be left out.
	if allRead && (sum > Whole || sum < Whole-Whole/100) {
		p.Fail(fields["shares"], "make them add up to 100%", "the shares add up to %s", percentWords(sum))
	} else if len(s.Split) > maxRegions {
		p.Fail(fields["shares"], "group some of them", "a limit is split between at most %d regions", maxRegions)
	}
}

// checkRegion reports whether the node has a valid name for a region, and records a problem if not.
func (p *parser) checkRegion(n *node) bool {
	if !IsRegion(n.Value) {
		p.Fail(n, RegionAdvice, "%.64q cannot be a region's name", n.Value)
	}
	return IsRegion(n.Value)
}

// fitSharing sets q.Slack, the most that nodes may lease, if the limit is leased. It also refuses a
// quota that is too small to split between regions. It reports problems at the node at.
func (p *parser) fitSharing(l *Limit, q *Quota, at *node) {
	s := l.Sharing
	rule := &q.Rule
	if s == nil || rule.Closed || rule.Limit == 0 {
		return
	}
	if s.leased {
		q.Slack = min(max(s.slackAmount, rule.Part(s.slackShare, Whole).Limit), rule.Limit)
	}
	for _, region := range slices.Sorted(maps.Keys(s.Split)) {
		if share := s.Split[region]; share > 0 && rule.Part(share, Whole).Limit < l.oneRequest() {
			p.Fail(
				at,
				"raise the burst or the rate, or use mode: home",
				"region %s could admit nothing with %s of this",
				region,
				percentWords(share),
			)
		}
	}
}

// parseGuarantee reads a limit's guarantees, and puts the rest of the limit in the shared pool. It
// divides the rate exactly, and the burst in proportion.
func (p *parser) parseGuarantee(l *Limit, s quotaSettings, n *node, shape string) {
	fields := p.Fields(n, "guarantee", "per", "rates")
	sharing := l.Sharing
	whole := &l.Quota.Rule
	for _, item := range p.Items(fields["per"]) {
		if name, ok := p.Text(item, "an attribute in per"); ok && p.checkAttributeName(item, name) {
			p.refuseClientSupplied(item, name, "another's guarantee")
			if isBuiltIn(name) || l.match.capture(p.policy.attributes.add(name)) {
				p.Fail(
					item,
					"use an attribute such as tenant",
					"a guarantee cannot go by %s, which is a part of the request",
					name,
				)
			}
			sharing.guaranteedBy = append(sharing.guaranteedBy, p.policy.attributes.add(name))
		}
	}
	if len(sharing.guaranteedBy) == 0 || fields["rates"] == nil || whole.Num == 0 {
		p.Fail(
			n,
			"write it like {per: [tenant], rates: {acme: 200/s}}, on a limit above 0/s",
			"a guarantee needs per and rates",
		)
		return
	}
	sharing.guarantees = map[string]*Guarantee{}
	left := big.NewRat(1, 1)
	p.eachRate(sharing.guaranteedBy, nil, fields["rates"], func(values []string, at *node) {
		var ok bool
		s.rate, ok = p.rate(at)
		if !ok {
			return
		}
		s.rateNode = at
		s.burstNode = nil
		own := p.bucketRule(l, s)
		part := new(big.Rat).Quo(big.NewRat(own.Num, max(own.Den, 1)), big.NewRat(whole.Num, whole.Den))
		left.Sub(left, part)
		g := &Guarantee{Rule: partOf(whole, part), values: values, rate: s.rate}
		var name []byte
		for _, value := range values {
			name = appendPart(name, formText, value)
		}
		if g.Rule.Limit < l.oneRequest() {
			p.Fail(
				at,
				"raise this rate or the limit's burst",
				"this guarantee's part of the burst is less than one request",
			)
		} else if sharing.guarantees[string(name)] != nil {
			p.Fail(at, "remove one of them", "%s has two guarantees", Printable(strings.Join(values, " ")))
		}
		g.Table = store.NewTable(l.scope(), l.Name, fmt.Sprintf("%s guarantee %q", shape, values))
		sharing.guarantees[string(name)] = g
		sharing.ordered = append(sharing.ordered, g)
	})
	sharing.Pool = new(partOf(whole, left))
	if left.Sign() < 0 {
		p.Fail(fields["rates"], "lower them, or raise the limit's rate", "the guarantees add up to more than the limit")
	} else if left.Sign() > 0 && sharing.Pool.Limit < l.oneRequest() {
		p.Fail(
			fields["rates"],
			"raise the limit's burst",
			"the guarantees leave a pool whose burst is less than one request",
		)
	}
}

// eachRate walks a guarantee's rates, which are maps nested one level for each attribute in by. It
// calls found with each combination of values and the node of its rate.
func (p *parser) eachRate(by []attribute, values []string, n *node, found func([]string, *node)) {
	if len(by) == 0 {
		found(values, n)
		return
	}
	for _, pair := range p.Pairs(n, "the rates by "+p.policy.attributes.names[by[0]]) {
		if pair.Key.Value == "" || strings.Contains(pair.Key.Value, "*") {
			p.Fail(pair.Key, "list each one", "a guarantee is for one whole value, so that they can be added up")
		}
		value := p.normalizeValue(p.policy.attributes.spellings[by[0]], pair.Key, pair.Key.Value)
		p.eachRate(by[1:], append(slices.Clip(values), value), pair.Value, found)
	}
}

// partOf returns the rule for a fraction of whole. It rounds the fraction down if it is too fine to
// count exactly.
func partOf(whole *algorithm.Rule, part *big.Rat) algorithm.Rule {
	if part.Num().IsInt64() && part.Denom().IsInt64() && part.Denom().Int64() <= algorithm.MaxAmount {
		return whole.Part(part.Num().Int64(), part.Denom().Int64())
	}
	const fine = 1_000_000_000_000
	roundedDown := new(big.Int).Mul(part.Num(), big.NewInt(fine))
	return whole.Part(roundedDown.Quo(roundedDown, part.Denom()).Int64(), fine)
}

// scope returns the scope of the limit's tables, which names its home region if it has one.
func (l *Limit) scope() store.Scope {
	if l.Sharing != nil && l.Sharing.Home != "" {
		return store.HomeIn(l.Sharing.Home)
	}
	return store.Live
}

// warnOfUselessSharing warns of valid settings that are probably mistakes: leases too small to be
// used, and reserves that leave other traffic nothing.
func (p *parser) warnOfUselessSharing(l *Limit, fields yamlfile.Fields) {
	s := l.Sharing
	rule := cmp.Or(l.Sharing.Pool, &l.Quota.Rule)
	if rule.Closed {
		return
	}
	if s.leased && l.Quota.Slack < 2*l.oneRequest() {
		p.Warn(
			fields["accuracy"],
			"raise the burst or max_error",
			"limit %q stays exact, since max_error is less than 2 requests",
			l.Name,
		)
	}
	if s.reserves != nil && rule.Limit-reserved(rule, s.reservedShare()) < l.oneRequest() {
		p.Warn(
			fields["reserve"],
			"raise the burst, or lower the shares",
			"the reserves of limit %q leave other traffic nothing",
			l.Name,
		)
	}
}
