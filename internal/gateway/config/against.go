package config

import (
	"fmt"
	"slices"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/llm"
)

const verifiedSources = "take it from a JWT, a lookup or a header with from: proxy"

// Against holds what the routes require to what a policy can verify. Its error is a yamlfile.Problems.
func (c *Config) Against(p *policy.Policy) (warnings yamlfile.Problems, err error) {
	var r yamlfile.Reader
	c.warnOfUnsourced(&r, p)
	for _, route := range c.Routes {
		if route.Queue != nil {
			route.Queue.against(&r, p)
		}
		if route.LLM != nil {
			route.LLM.against(&r, p, c.Money)
		}
		isVerified := func(name string) bool { return p.Trust(name) == policy.Verified }
		for i, name := range route.Require {
			switch at, trust := route.requireAt[i], p.Trust(name); {
			case trust == policy.ClientsWord:
				r.Fail(at, verifiedSources, "%s is the client's word, so it cannot be required", name)
			case trust == policy.Unchecked && route.LendsCredentials() && !slices.ContainsFunc(route.Require, isVerified):
				r.Fail(
					at,
					"give the policy a lookup by it",
					"%s is a secret that nothing looks up, so route %q would lend its upstream's credentials to anyone who makes one up",
					name,
					route.Name,
				)
			case trust == policy.Unchecked:
				r.Warn(
					at,
					"give the policy a lookup by it",
					"%s is a secret that nothing looks up, so any value passes for one",
					name,
				)
			case lacksSource(p, name):
				r.Warn(
					at,
					verifiedSources,
					"the policy has no source for %s, so route %q refuses every request",
					name,
					route.Name,
				)
			}
		}
	}
	return r.Warnings(), r.Err()
}

// lacksSource is false with a table, whose rows may come to give any attribute.
func lacksSource(p *policy.Policy, name string) bool {
	return p.Trust(name) == policy.Unsourced && !p.NeedsTable()
}

// warnOfUnsourced finds a misspelled attribute, which would merge a limit's counters or turn it off.
func (c *Config) warnOfUnsourced(r *yamlfile.Reader, p *policy.Policy) {
	hasModels := slices.ContainsFunc(c.Routes, func(route *Route) bool { return route.LLM != nil })
	var seen []string
	for _, limit := range p.AllLimits() {
		for _, name := range p.Unsourced(limit) {
			if isOfModels := name == llm.ModelAttribute ||
				name == llm.UpstreamAttribute; !slices.Contains(seen, name) &&
				(!hasModels || !isOfModels) {
				seen = append(seen, name)
				r.Warn(
					c.routesAt,
					"check its spelling, or give it a source in the policy's attributes",
					"limit %q needs %s, which no request through the gateway has",
					limit.Name,
					policy.Printable(name),
				)
			}
		}
	}
}

func (l *LLM) against(r *yamlfile.Reader, p *policy.Policy, money []string) {
	if l.tenantAt != nil && lacksSource(p, l.Tenant) && !policy.IsBuiltIn(l.Tenant) {
		r.Warn(
			l.tenantAt,
			verifiedSources,
			"the policy has no source for %s, so usage is recorded under no tenant",
			policy.Printable(l.Tenant),
		)
	}
	var units []string
	for _, limit := range p.AllLimits() {
		if slices.Contains(units, limit.Unit) {
			continue
		}
		units = append(units, limit.Unit)
		switch fix := fmt.Sprintf("add units: {%s: {decimals: 6}} to the policy", limit.Unit); {
		case limit.Unit == l.money && limit.Decimals == 0:
			r.Fail(
				l.at,
				fix,
				"limit %q counts whole %s, to which each call would be rounded up",
				limit.Name,
				limit.Unit,
			)
		case limit.Unit == l.money && limit.Decimals < 4:
			r.Warn(
				l.at,
				fix,
				"each call is rounded up to %s %s for limit %q",
				amount.Decimal{Digits: 1, Decimals: limit.Decimals},
				limit.Unit,
				limit.Name,
			)
		case limit.Unit != l.money && slices.Contains(money, limit.Unit):
			r.Warn(
				l.at,
				"give the route prices in it",
				"no model here has a price in %s, so a call that limit %q applies to is refused",
				limit.Unit,
				limit.Name,
			)
		case limit.Unit != l.money && !slices.Contains(countedUnits, limit.Unit):
			fix = "if that is money, give the route prices in it"
			if meant, isClose := yamlfile.Nearest(limit.Unit, slices.Concat(countedUnits, money)); isClose {
				fix = fmt.Sprintf("did you mean %q?", meant)
			}
			r.Warn(
				l.at,
				fix,
				"limit %q never applies here, since no call has a cost in %s",
				limit.Name,
				policy.Printable(limit.Unit),
			)
		}
	}
}
