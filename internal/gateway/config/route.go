package config

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/policy"
)

func (p *parser) parseRoutes(items []*node) {
	var all []yamlfile.Fields
	var matches []*node
	for _, n := range items {
		fields := p.Fields(n, "a route",
			"name", "match", "upstream", "timeout", "require", "allow_anonymous",
			"cache", "queue", "llm", "on_limit", "fallback")
		all = append(all, fields)
		matches = append(matches, fields["match"])
	}
	p.Selector = policy.NewSelector(&p.Reader, matches)
	for i, n := range items {
		r := p.parseRoute(i, n, all[i])
		for j, earlier := range p.Routes {
			if earlier.Name == r.Name {
				p.Fail(n, "rename one", "two routes are named %q", r.Name)
			} else if p.Selector.Covers(j, i) {
				p.Warn(
					n,
					"put the narrower one first",
					"route %q is never reached, since %q matches first",
					r.Name,
					earlier.Name,
				)
				break
			}
		}
		p.Routes = append(p.Routes, r)
	}
	p.warnOfUnmeteredRoutes(items)
}

func (p *parser) parseRoute(index int, n *node, fields yamlfile.Fields) *Route {
	r := &Route{
		Name:     fmt.Sprint("route-", index+1),
		Paths:    fmt.Sprintf("%q", p.Selector.Patterns(index, "path")),
		Upstream: p.upstreamNamed(fields["upstream"], "upstream"),
	}
	if name, ok := p.Text(fields["name"], "name"); ok {
		p.checkName(fields["name"], "a route")
		r.Name = name
	}
	if fields["upstream"] == nil {
		p.Fail(n, "name one of the upstreams", "route %q has no upstream", r.Name)
	}
	r.Upstream = cmp.Or(r.Upstream, &Upstream{})
	r.Cache = p.parseCache(index, fields["cache"])
	p.parseFallback(r, index, fields["fallback"])
	p.parseTimes(r, fields["timeout"])
	p.parseLLM(r, index, fields)
	r.FallsBackOnLimit = p.Choice(fields["on_limit"], "on_limit", "reject", "fallback") == 1
	if r.FallsBackOnLimit && r.Cache == nil && r.Static == nil && r.LLM.fallbacks() == nil {
		p.Warn(
			fields["on_limit"],
			"give the route a cache, a static answer or a model to fall back to",
			"route %q has nothing to answer with in place of a 429",
			r.Name,
		)
	}
	p.parseRequire(r, n, fields)
	p.parseQueue(r, index, fields)
	return r
}

// upstreamNamed returns the upstream that n names. It returns nil if n is absent, or after
// reporting an unknown name.
func (p *parser) upstreamNamed(n *node, what string) *Upstream {
	name, ok := p.Text(n, what)
	var names []string
	for _, u := range p.Upstreams {
		names = append(names, u.Name)
		if ok && u.Name == name {
			return u
		}
	}
	if ok && names == nil {
		p.Fail(n, "add it under upstreams, with its url", "there is no upstream named %.64q", name)
	} else if ok {
		p.Fail(n, yamlfile.Suggest(name, names), "there is no upstream named %.64q", name)
	}
	return nil
}

// parseTimes sets the route's Timeout and OriginTime, so that the fallbacks still have time after
// an upstream that hangs.
func (p *parser) parseTimes(r *Route, n *node) {
	r.OriginTime = r.Upstream.Timeout + r.Upstream.MaxWait
	rest := time.Second
	part := 0.9
	if r.Backup != nil {
		rest = min(r.Backup.Timeout, r.Upstream.Timeout)
		part = 2.0 / 3
	}
	r.Timeout = p.timeout(n, "timeout", r.OriginTime+rest)
	if n != nil {
		r.OriginTime = min(r.OriginTime, time.Duration(part*float64(r.Timeout)))
	}
}

// parseRequire reads the route's required attributes. It reports a route that would let anyone use
// an upstream's credentials without saying so.
func (p *parser) parseRequire(r *Route, n *node, fields yamlfile.Fields) {
	for _, item := range p.Items(fields["require"]) {
		name, ok := p.Text(item, "a required attribute")
		if ok && (name == "" || policy.IsBuiltIn(name)) {
			p.Fail(
				item,
				"name an attribute from a JWT, a lookup or a trusted proxy",
				"%.64q says nothing of who is calling",
				name,
			)
		}
		r.Require = append(r.Require, name)
		r.requireAt = append(r.requireAt, item)
	}
	anonymous := p.Bool(fields["allow_anonymous"], "allow_anonymous")
	if anonymous && r.Require != nil {
		p.Fail(fields["allow_anonymous"], "remove one of them", "route %q has both require and allow_anonymous", r.Name)
	}
	called := []*Upstream{r.Upstream, r.Backup}
	for _, s := range r.LLM.fallbacks() {
		if !slices.Contains(called, s.Upstream) {
			called = append(called, s.Upstream)
		}
	}
	for _, u := range called {
		if u != nil && u.HasCredentials && r.Require == nil && !anonymous {
			p.Fail(
				n,
				"add require: [ATTRIBUTE], or accept that with allow_anonymous: true",
				"upstream %q adds credentials, which route %q would lend to anyone",
				u.Name,
				r.Name,
			)
		}
	}
}
