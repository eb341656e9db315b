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

// bearing says what a change of a fact touches.
type bearing uint8

const (
	// onNothing leaves each counter's verdicts as they are while the store answers.
	onNothing bearing = iota
	onWhatCounts
	onRate
	onRegions
)

// fact is one setting in a spelling of its own, whichever way the file has it.
// Its text is empty for the default.
type fact struct {
	key, text string
	bearing   bearing
}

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

func textIf(condition bool, text any) string {
	if !condition {
		return ""
	}
	return fmt.Sprint(text)
}

func quoted(text string) string { return textIf(text != "", Printable(text)) }

func (l *Limit) rateText(q *Quota) string {
	if q.Rule.Kind == algorithm.Permits {
		return fmt.Sprintf("%d at a time", q.Rule.Limit)
	}
	return q.Rate.String()
}

func (l *Limit) burstText(q *Quota) string {
	if !q.Rule.Kind.IsBucket() || q.Rule.Closed {
		return ""
	}
	whole, _ := q.Rule.Drained(q.Rate.Period)
	return textIf(q.Rule.Limit != max(whole, l.oneRequest()), l.inUnits(q.Rule.Limit))
}

// inFull is String with every value.
func (cs conditions) inFull() string {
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

// facts gives every limit the same keys, in the same order, with the rate first.
func (p *Policy) facts(l *Limit) []fact {
	rule := &l.Quota.Rule
	var overrides []string
	for _, o := range l.overrides {
		burst := l.burstText(o.quota)
		quota := l.rateText(o.quota) + textIf(burst != "", " burst "+burst)
		overrides = append(overrides, quota+" where "+o.match.inFull())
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
		{"rate", l.rateText(l.Quota), onRate},
		{"burst", l.burstText(l.Quota), onRate},
		{"max_wait", maxWait, onRate},
		{"overrides", inBrackets(overrides), onRate},
		{"hold", hold, onWhatCounts},
		{"algorithm", rule.Kind.String(), onWhatCounts},
		{"timezone", textIf(rule.Zone != nil && rule.Zone.String() != "UTC", rule.Zone), onWhatCounts},
		{"per", inBrackets(printables(p.Per(l))), onWhatCounts},
		{"if_missing", whenMissing, onWhatCounts},
		{"match", l.match.inFull(), onWhatCounts},
		{"except", l.except.inFull(), onWhatCounts},
		{"unit", unit, onWhatCounts},
		{"count_if", joinWords(l.CountIf, " or "), onWhatCounts},
		{"in force", l.span(), onWhatCounts},
		{"default", textIf(l.implied, "yes"), onWhatCounts},
		{"shadow", textIf(l.Shadow, "on"), onNothing},
		{"on_store_failure", textIf(l.OnFailure != FailLocal, l.OnFailure), onNothing},
		{"emergency_rate", emergency, onNothing},
		{"owner", textIf(!l.implied, quoted(l.Owner)), onNothing},
		{"description", quoted(l.Description), onNothing},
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
		reserves = append(reserves, percentWords(r.share)+" where "+r.match.inFull())
	}
	for _, region := range slices.Sorted(maps.Keys(s.Split)) {
		regions = append(regions, region+" "+percentWords(s.Split[region]))
	}
	slack := cmp.Or(textIf(s.slackShare > 0, percentWords(s.slackShare)), l.inUnits(s.slackAmount).String())
	return []fact{
		{"accuracy", textIf(s.leased, "leased within "+slack), onNothing},
		{"guarantee", inBrackets(guarantees), onRate},
		{"reserve", inBrackets(reserves), onRate},
		{"regions", inBrackets(regions) + textIf(s.Home != "", "home in "+s.Home), onRegions},
	}
}

// readingFacts are the settings that turn a request into attributes.
func (p *Policy) readingFacts() map[string]string {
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

func (x *Exemption) text() string {
	limits := cmp.Or(inBrackets(printables(slices.Sorted(maps.Keys(x.limits)))), "every limit")
	parts := []string{
		"lifts " + limits,
		textIf(len(x.match) > 0, "where "+x.match.inFull()),
		x.span(),
		textIf(x.Owner != "", "owned by "+Printable(x.Owner)),
		textIf(x.Reason != "", "for "+Printable(x.Reason)),
	}
	parts = slices.DeleteFunc(parts, func(part string) bool { return part == "" })
	return strings.Join(parts, " ")
}
