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

// CheckAgainst checks the configuration against a policy: that the policy can verify the attributes
// that routes rely on, and that its limits can apply to the gateway's requests. It returns the
// warnings, and a yamlfile.Problems as the error if any check fails.
func (c *Config) CheckAgainst(p *policy.Policy) (warnings yamlfile.Problems, err error) {
	var r yamlfile.Reader
	c.warnOfUnsourced(&r, p)
	for _, route := range c.Routes {
		if route.Queue != nil {
			route.Queue.checkAgainst(&r, p)
		}
		if route.LLM != nil {
			route.LLM.checkAgainst(&r, p, c.Money)
		}
		isVerified := func(name string) bool { return p.Trust(name) == policy.Verified }
		for i, name := range route.Require {
			at := route.requireAt[i]
			trust := p.Trust(name)
			switch {
			case trust == policy.ClientSupplied:
				r.Fail(at, verifiedSources, "%s is supplied by the client, so it cannot be required", name)
			case trust == policy.Unchecked && route.LendsCredentials() &&
				!slices.ContainsFunc(route.Require, isVerified):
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

// lacksSource reports whether the policy has no way to supply the attribute. It returns false for a
// policy with a lookup table, whose rows may later supply any attribute.
func lacksSource(p *policy.Policy, name string) bool {
	return p.Trust(name) == policy.Unsourced && !p.NeedsTable()
}

// warnOfUnsourced warns of each attribute that a limit uses but no request has. That is usually a
// misspelling, which would merge the limit's counters or turn the limit off.
func (c *Config) warnOfUnsourced(r *yamlfile.Reader, p *policy.Policy) {
	hasModels := slices.ContainsFunc(c.Routes, func(route *Route) bool { return route.LLM != nil })
	var seen []string
	for _, limit := range p.AllLimits() {
		for _, name := range p.Unsourced(limit) {
			// The gateway itself supplies these attributes on a route with llm.
			isSupplied := hasModels && (name == llm.ModelAttribute || name == llm.UpstreamAttribute)
			if !isSupplied && !slices.Contains(seen, name) {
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

// checkAgainst checks that the policy supplies the route's tenant, and that the units of its limits
// suit the route's costs. money lists the configuration's units of money.
func (l *LLM) checkAgainst(r *yamlfile.Reader, p *policy.Policy, money []string) {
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
		fix := fmt.Sprintf("add units: {%s: {decimals: 6}} to the policy", limit.Unit)
		switch {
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

// checkAgainst checks that each attribute that the queue passes on is verified by the policy, and
// is not a secret.
func (q *Queue) checkAgainst(r *yamlfile.Reader, p *policy.Policy) {
	for i, at := range q.attributesAt {
		name := q.Attributes[i]
		switch {
		case p.IsSecret(name):
			r.Fail(at, "name a column of its lookup", "%s is a secret, so it cannot be stored", name)
		case p.Trust(name) == policy.ClientSupplied:
			r.Fail(
				at,
				"list its header under headers",
				"%s is supplied by the client, so the gateway cannot vouch for it",
				name,
			)
		case lacksSource(p, name):
			r.Warn(at, verifiedSources, "the policy has no source for %s, so the upstream never gets it", name)
		}
	}
}
