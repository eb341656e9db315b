package policy

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
)

// effect classifies a limit's setting by what changing it affects.
type effect uint8

const (
	// affectsNothing marks a setting, such as owner, that does not change what a counter admits
	// while the store is up.
	affectsNothing effect = iota
	// affectsCounting marks a setting that changes which requests are counted, on which counter, or
	// by which algorithm.
	affectsCounting
	// affectsRate marks a setting that changes how much a counter admits.
	affectsRate
	// affectsRegions marks a setting that changes how regions share the limit.
	affectsRegions
)

// fact is one setting of a limit in a canonical form, however the file wrote it, so that two limits
// can be compared. Its text is empty for most settings that have their default.
type fact struct {
	key, text string
	effect    effect
}

// String returns the rate as a policy writes it, such as "60/min".
func (r Rate) String() string {
	period := (time.Duration(r.Period) * time.Microsecond).String()
	units := []struct {
		name   string
		length int64
	}{{"s", second}, {"min", 60 * second}, {"h", 3600 * second}, {"day", day}}
	for _, unit := range units {
		// A day that is not a calendar day is written as 24h.
		if r.Period == unit.length && unit.length != day {
			period = unit.name
		} else if r.Period > unit.length && r.Period%unit.length == 0 {
			period = strconv.FormatInt(r.Period/unit.length, 10) + unit.name
		}
	}
	if r.calendar != algorithm.Epoch {
		period = r.periodWords()
	}
	return r.Amount.String() + "/" + period
}

// textIf returns text as a string if the condition is true, and otherwise "".
func textIf(condition bool, text any) string {
	if !condition {
		return ""
	}
	return fmt.Sprint(text)
}

// quoted is like Printable, but leaves an empty text empty.
func quoted(text string) string { return textIf(text != "", Printable(text)) }

func (l *Limit) rateText(q *Quota) string {
	if q.Rule.Kind == algorithm.Permits {
		return fmt.Sprintf("%d at a time", q.Rule.Limit)
	}
	return q.Rate.String()
}

// burstText returns a bucket's burst, or "" if the burst is the default or the quota has none.
func (l *Limit) burstText(q *Quota) string {
	if !q.Rule.Kind.IsBucket() || q.Rule.Closed {
		return ""
	}
	whole, _ := q.Rule.Drained(q.Rate.Period)
	return textIf(q.Rule.Limit != max(whole, l.oneRequest()), l.inUnits(q.Rule.Limit))
}

// fullText is like String, but lists every value, in a canonical order.
func (cs conditions) fullText() string {
	var all []string
	for _, c := range cs {
		var values []string
		for _, p := range c.patterns {
			values = append(values, Printable(p.text))
		}
		slices.Sort(values)
		all = append(all, Printable(c.name)+" is "+strings.Join(values, " or "))
	}
	slices.Sort(all)
	return strings.Join(all, " and ")
}

// span describes the start and the expiry in words that do not depend on the current time.
func (v validity) span() string { return strings.TrimSpace(v.words(time.Time{})) }

func inBrackets(items []string) string {
	return textIf(len(items) > 0, "["+strings.Join(items, ", ")+"]")
}

func printables(texts []string) (all []string) {
	for _, text := range texts {
		all = append(all, Printable(text))
	}
	return all
}

// facts returns the limit's settings. Every limit has the same keys in the same order, with the
// rate first.
func (p *Policy) facts(l *Limit) []fact {
	rule := &l.Quota.Rule
	var overrides []string
	for _, o := range l.overrides {
		burst := l.burstText(o.quota)
		quota := l.rateText(o.quota) + textIf(burst != "", " burst "+burst)
		overrides = append(overrides, quota+" where "+o.match.fullText())
	}
	var emergency string
	if l.Emergency != nil {
		emergency = l.rateText(l.Emergency)
	}
	maxWait := textIf(rule.Kind == algorithm.LeakyBucket && rule.Period != defaultMaxWait, spanWords(rule.Period))
	hold := textIf(rule.Kind == algorithm.Permits && rule.Period != defaultHold, spanWords(rule.Period))
	unit := Printable(l.Unit) + textIf(l.Decimals > 0, fmt.Sprintf(" with %d decimals", l.Decimals))
	var whenMissing string
	switch l.ifMissing {
	case skipLimit:
		whenMissing = "skip"
	case denyRequest:
		whenMissing = "deny"
	}
	return append([]fact{
		{"rate", l.rateText(l.Quota), affectsRate},
		{"burst", l.burstText(l.Quota), affectsRate},
		{"max_wait", maxWait, affectsRate},
		{"overrides", inBrackets(overrides), affectsRate},
		{"hold", hold, affectsCounting},
		{"algorithm", rule.Kind.String(), affectsCounting},
		{"timezone", textIf(rule.Zone != nil && rule.Zone.String() != "UTC", rule.Zone), affectsCounting},
		{"per", inBrackets(printables(p.Per(l))), affectsCounting},
		{"if_missing", whenMissing, affectsCounting},
		{"match", l.match.fullText(), affectsCounting},
		{"except", l.except.fullText(), affectsCounting},
		{"unit", unit, affectsCounting},
		{"count_if", joinWords(l.CountIf, " or "), affectsCounting},
		{"in force", l.span(), affectsCounting},
		{"default", textIf(l.implied, "yes"), affectsCounting},
		{"shadow", textIf(l.Shadow, "on"), affectsNothing},
		{"on_store_failure", textIf(l.OnFailure != FailLocal, l.OnFailure), affectsNothing},
		{"emergency_rate", emergency, affectsNothing},
		{"owner", textIf(!l.implied, quoted(l.Owner)), affectsNothing},
		{"description", quoted(l.Description), affectsNothing},
	}, p.sharingFacts(l)...)
}

func (p *Policy) sharingFacts(l *Limit) []fact {
	s := cmp.Or(l.Sharing, &Sharing{})
	var guarantees, reserves, regions []string
	for _, g := range s.ordered {
		var whose []string
		for i, a := range s.guaranteedBy {
			whose = append(whose, Printable(p.attributes.names[a])+"="+Printable(g.values[i]))
		}
		guarantees = append(guarantees, strings.Join(whose, " ")+" "+g.rate.String())
	}
	slices.Sort(guarantees)
	for _, r := range s.reserves {
		reserves = append(reserves, percentWords(r.share)+" where "+r.match.fullText())
	}
	for _, region := range slices.Sorted(maps.Keys(s.Split)) {
		regions = append(regions, region+" "+percentWords(s.Split[region]))
	}
	slack := cmp.Or(textIf(s.slackShare > 0, percentWords(s.slackShare)), l.inUnits(s.slackAmount).String())
	return []fact{
		{"accuracy", textIf(s.leased, "leased within "+slack), affectsNothing},
		{"guarantee", inBrackets(guarantees), affectsRate},
		{"reserve", inBrackets(reserves), affectsRate},
		{"regions", inBrackets(regions) + textIf(s.Home != "", "home in "+s.Home), affectsRegions},
	}
}

// extractionFacts returns, in canonical form and by name, the settings that turn a request into
// attributes.
func (p *Policy) extractionFacts() map[string]string {
	var proxies []string
	for _, prefix := range p.Sources.TrustedProxies {
		proxies = append(proxies, prefix.String())
	}
	slices.Sort(proxies)
	facts := map[string]string{"trusted_proxies": inBrackets(proxies), "ipv6_prefix": strconv.Itoa(p.ipv6Prefix)}
	for _, s := range p.Sources.Attributes {
		source := fmt.Sprintf("%s %s", s.Place, Printable(s.Field))
		facts["attribute "+Printable(s.Name)] = source + textIf(s.FromProxy, " from a proxy")
	}
	for a, s := range p.attributes.spellings {
		if s != (spelling{}) {
			key := "attribute " + Printable(p.attributes.names[a])
			flags := textIf(s.secret, " (secret)") + textIf(s.lowercase, " (lowercase)")
			facts[key] = strings.TrimSpace(facts[key] + flags)
		}
	}
	if j := p.Sources.JWT; j != nil {
		keys := cmp.Or(
			quoted(j.JWKSURL),
			textIf(j.SecretEnv != "", "secret_env "+Printable(j.SecretEnv)),
			fmt.Sprintf("keys %.6x", sha256.Sum256([]byte(j.JWKS+j.PublicKey))),
		)
		issuer := textIf(j.Issuer != "", " issuer "+Printable(j.Issuer))
		audience := textIf(j.Audience != "", " audience "+Printable(j.Audience))
		facts["jwt"] = keys + issuer + audience
	}
	return facts
}

// lookupText describes the lookup in canonical form, or returns "" if there is none.
func (p *Policy) lookupText() string {
	l := p.Lookup
	if l == nil {
		return ""
	}
	return fmt.Sprintf(
		"%s by %s%s",
		cmp.Or(textIf(l.file != nil, "a file"), "table "+Printable(l.Table)),
		Printable(l.By()),
		textIf(l.denyUnknown, ", denying the unknown"),
	)
}

// text describes the exemption in canonical form.
func (x *Exemption) text() string {
	limits := cmp.Or(inBrackets(printables(slices.Sorted(maps.Keys(x.limits)))), "every limit")
	parts := []string{
		"lifts " + limits,
		textIf(len(x.match) > 0, "where "+x.match.fullText()),
		x.span(),
		textIf(x.Owner != "", "owned by "+Printable(x.Owner)),
		textIf(x.Reason != "", "for "+Printable(x.Reason)),
	}
	parts = slices.DeleteFunc(parts, func(part string) bool { return part == "" })
	return strings.Join(parts, " ")
}
