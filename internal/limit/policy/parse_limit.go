package policy

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/store"
)

// countingKeys returns the YAML keys that both a limit and the baseline may have.
func countingKeys() []string {
	return []string{
		"owner", "description", "per", "if_missing", "rate", "algorithm", "burst", "max_wait", "timezone",
		"concurrency", "hold", "unit", "count_if", "overrides", "shadow", "not_before", "expires",
		"on_store_failure", "emergency_rate", "accuracy", "max_error", "guarantee", "reserve", "regions",
	}
}

func (p *parser) parseLimit(n *node) *Limit {
	fields := p.Fields(n, "a limit", append([]string{"name", "match", "except"}, countingKeys()...)...)
	l := &Limit{}
	if !yamlfile.IsMap(n) {
		if yamlfile.IsNull(n) {
			p.Fail(n, "remove the dash, or write the limit after it", "this limit is empty")
		}
		return l
	}
	l.Name = p.parseName(n, fields["name"], "limit", p.limitNodes)
	if l.Name == BaselineName {
		p.Fail(
			fields["name"],
			"rename it, or move it to the top-level baseline key",
			"the name %q is reserved",
			BaselineName,
		)
	}
	l.match = p.parseConditions(fields["match"], "match")
	l.except = p.parseConditions(fields["except"], "except")
	p.warnOfEscapes(l, n)
	p.parseCounting(l, n, fields)
	p.noteOwnerless(l, n)
	return l
}

// noteOwnerless records a limit that has no owner, for ProposalProblems.
func (p *parser) noteOwnerless(l *Limit, n *node) {
	if strings.TrimSpace(l.Owner) == "" {
		p.policy.ownerless = append(p.policy.ownerless, yamlfile.Problem{
			Line:       n.Line,
			Column:     n.Column,
			Message:    fmt.Sprintf("limit %q has no owner", l.Name),
			Suggestion: "give it one, or all limits one with owner at the top",
		})
	}
}

// parseBaseline reads the baseline. It returns nil for "none", and the default if n is absent.
func (p *parser) parseBaseline(n *node) *Limit {
	if n == nil {
		return p.impliedBaseline()
	}
	if !yamlfile.IsMap(n) {
		if !strings.EqualFold(n.Value, "none") {
			p.Fail(n, "write baseline: none, or baseline: {per: [ip], rate: 100/s}", "baseline must be none or a map")
		}
		return nil
	}
	l := p.parseBaselineMap(n)
	p.noteOwnerless(l, n)
	return l
}

func (p *parser) parseBaselineMap(n *node) *Limit {
	l := &Limit{Name: BaselineName}
	p.parseCounting(l, n, p.Fields(n, "the baseline", countingKeys()...))
	return l
}

// impliedBaseline returns the default baseline, or nil if the policy has no enforced limit.
func (p *parser) impliedBaseline() *Limit {
	if !slices.ContainsFunc(p.policy.Limits, func(l *Limit) bool { return !l.Shadow }) {
		return nil
	}
	root, err := yamlfile.Load([]byte("{per: [tenant, user, ip], rate: 1000/s}"))
	if err != nil {
		panic(err)
	}
	l := p.parseBaselineMap(root)
	l.implied = true
	return l
}

// parseCounting reads the countingKeys of a limit or of the baseline into l, and names its table.
func (p *parser) parseCounting(l *Limit, n *node, fields yamlfile.Fields) {
	l.Owner = p.policy.Owner
	l.Unit = amount.Requests
	if owner, ok := p.Text(fields["owner"], "owner"); ok {
		l.Owner = owner
	}
	l.Description, _ = p.Text(fields["description"], "description")
	if unit, ok := p.Text(fields["unit"], "unit"); ok {
		l.Unit = unit
	}
	if meant, isClose := yamlfile.Nearest(l.Unit, []string{amount.Requests}); isClose && meant != l.Unit {
		p.Warn(
			fields["unit"],
			`did you mean "requests"?`,
			"this limit applies only to requests that carry a cost in %q",
			l.Unit,
		)
	}
	if fields["concurrency"] == nil {
		l.Decimals = p.policy.decimals[l.Unit]
	}
	l.Shadow = p.Bool(fields["shadow"], "shadow")
	l.validity = p.parseValidity(fields)
	l.CountIf = p.parseCountIf(fields["count_if"])
	per := p.parsePer(l, fields["per"])
	l.ifMissing = ifMissing(max(p.Choice(fields["if_missing"], "if_missing", "ip", "skip", "deny"), 0))

	base, ok := p.parseSettings(l, n, fields)
	if ok {
		p.parseSharing(l, base.kind, fields)
		l.Quota = p.newQuota(l, base)
		if fields["guarantee"] != nil && base.kind == algorithm.TokenBucket {
			p.parseGuarantee(l, base, fields["guarantee"], shape(l, per))
		}
		if l.Sharing != nil {
			p.warnOfUselessSharing(l, fields)
		}
	}
	p.parseFailure(l, base, fields)
	if p.policy.Lookup != nil {
		p.policy.Lookup.settings[l.Name] = base
	}
	for _, item := range p.Items(fields["overrides"]) {
		l.overrides = append(l.overrides, p.parseOverride(l, base, item))
	}
	if l.Quota != nil {
		l.overrideIndex = new(newIndex(l.overrides, func(o override) conditions { return o.match }))
		l.Table = store.NewTable(l.scope(), l.Name, shape(l, per))
	}
}

// shape returns the settings that give a limit's counters their meaning. Its hash is part of the
// table's name, so the text is a stored format.
func shape(l *Limit, per []string) string {
	rule := &l.Quota.Rule
	text := fmt.Sprintf("%s %q %q %d", rule.Kind, per, l.Unit, l.Decimals)
	switch {
	case rule.Calendar != algorithm.Epoch:
		text += fmt.Sprintf(" %d %s", rule.Calendar, rule.Zone)
	case !rule.Kind.IsBucket() && rule.Kind != algorithm.Permits:
		text += fmt.Sprintf(" %d", rule.Period)
	}
	return text
}

// parsePer sets l.per, and returns the attributes' names. It sorts them, so that reordering them in
// the file keeps the counters.
func (p *parser) parsePer(l *Limit, n *node) []string {
	var names []string
	for _, item := range p.Items(n) {
		if name, ok := p.Text(item, "an attribute in per"); ok && p.checkAttributeName(item, name) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	names = slices.Compact(names)
	for _, name := range names {
		l.per = append(l.per, p.policy.attributes.add(name))
	}
	if len(names) > 0 {
		p.policy.attributes.add(attributeIP) // The address stands in for a missing attribute.
	}
	return names
}

// checkAttributeName reports whether name is valid for an attribute, and records a problem if it is
// not.
func (p *parser) checkAttributeName(n *node, name string) bool {
	if name == "" || name != strings.TrimSpace(name) || strings.ContainsAny(name, ",\n") || len(name) > maxNameSize {
		p.Fail(
			n,
			"use 1 to 128 bytes with no comma or outer space, and write several as a list: [tenant, user]",
			"%.64q cannot be an attribute's name",
			name,
		)
		return false
	}
	for _, builtIn := range builtIns() {
		if name != builtIn && strings.EqualFold(name, builtIn) {
			p.Warn(
				n,
				fmt.Sprintf("did you mean %q?", builtIn),
				"%q is not the built-in attribute, since names keep their case",
				name,
			)
		}
	}
	return true
}

var statusPattern = regexp.MustCompile(`^[1-5]([0-9]{2}|xx|XX)$`)

func (p *parser) parseCountIf(n *node) (ranges []StatusRange) {
	items := p.Items(p.Fields(n, "count_if", "status")["status"])
	if n != nil && yamlfile.IsMap(n) && len(items) == 0 {
		p.Fail(n, "write count_if: {status: [401, 403]}", "count_if lists no status")
	}
	for _, item := range items {
		text, ok := p.Text(item, "a status")
		if !statusPattern.MatchString(text) {
			if ok {
				p.Fail(item, "write one like 401, or a class like 5xx", "%.64q is not an HTTP status", text)
			}
		} else if status, err := strconv.Atoi(text); err == nil {
			ranges = append(ranges, StatusRange{status, status})
		} else {
			class := 100 * int(text[0]-'0')
			ranges = append(ranges, StatusRange{class, class + 99})
		}
	}
	return ranges
}

// warnOfLeakyBuckets warns if two enforced leaky buckets can apply to the same request.
func (p *parser) warnOfLeakyBuckets() {
	// Only the first leaky buckets are compared with later ones, so that a huge policy stays fast.
	const compared = 200
	var earlier []*Limit
	for _, l := range p.policy.Limits {
		if l.Shadow || l.Quota.Rule.Kind != algorithm.LeakyBucket {
			continue
		}
		overlaps := func(other *Limit) bool { return l.match.mayOverlap(other.match) }
		if i := slices.IndexFunc(earlier, overlaps); i >= 0 {
			p.Warn(
				p.limitNodes[l.Name],
				"make one of them a token_bucket if each must be evenly spaced",
				"leaky buckets %q and %q can meet on one request: "+
					"the longer delay applies, and only their average rates hold",
				earlier[i].Name,
				l.Name,
			)
		}
		if len(earlier) < compared {
			earlier = append(earlier, l)
		}
	}
}
