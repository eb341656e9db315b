package config

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/cache/tiers"
	"github.com/weirhq/weir/internal/gateway/httpcache"
	"github.com/weirhq/weir/internal/limit/policy"
)

func (p *parser) parseRoutes(items []*node) {
	var all []yamlfile.Fields
	var matches []*node
	for _, n := range items {
		all = append(
			all,
			p.Fields(
				n,
				"a route",
				"name",
				"match",
				"upstream",
				"timeout",
				"require",
				"allow_anonymous",
				"cache",
				"queue",
				"llm",
				"on_limit",
				"fallback",
			),
		)
		matches = append(matches, all[len(all)-1]["match"])
	}
	p.Selector = policy.NewSelector(&p.Reader, matches)
	for i, n := range items {
		r := p.parseRoute(i, n, all[i])
		for j, earlier := range p.Routes {
			if earlier.Name == r.Name {
				p.Fail(n, "rename one", "two routes are named %q", r.Name)
			} else if p.Selector.Hides(j, i) {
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
	p.warnOfRelays(items)
}

func (p *parser) parseRoute(index int, n *node, fields yamlfile.Fields) *Route {
	r := &Route{
		Name:     fmt.Sprint("route-", index+1),
		Paths:    fmt.Sprintf("%q", p.Selector.Named(index, "path")),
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
	if r.FallsBackOnLimit && r.Cache == nil && r.Static == nil && r.LLM.standbys() == nil {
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

// parseTimes leaves the lower rungs time after an upstream that hangs.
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
	for _, s := range r.LLM.standbys() {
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

func (p *parser) parseCache(index int, n *node) *Cache {
	fields := p.section(
		n,
		"cache",
		"ttl",
		"stale_for",
		"negative_ttl",
		"public",
		"ignore_headers",
		"max_body",
		"memory",
		"valid_ids",
	)
	if fields == nil {
		return nil
	}
	span := func(key string, fallback time.Duration) time.Duration {
		return policy.ReadSpan(&p.Reader, fields[key], key, fallback)
	}
	c := &Cache{
		Rules: httpcache.Rules{
			TTL:         span("ttl", 0),
			StaleFor:    span("stale_for", -1),
			NegativeTTL: span("negative_ttl", 30*time.Second),
			Public:      p.Bool(fields["public"], "public"),
		},
		Memory: p.size(
			fields["memory"],
			"memory",
			1<<40,
			tiers.DefaultMaxBytes,
		),
		IDs: p.parseIDs(index, fields["valid_ids"]),
	}
	c.IgnoreHeaders = p.parseIgnoredHeaders(fields["ignore_headers"])
	c.MaxBody = p.size(fields["max_body"], "max_body", 16<<20, min(1<<20, c.Memory))
	if c.MaxBody > c.Memory {
		p.Fail(fields["max_body"], "lower it, or raise memory", "max_body is larger than the cache's memory")
	}
	return c
}

// parseIgnoredHeaders gives canonical names in order, so that their spelling does not change the cache's keys.
func (p *parser) parseIgnoredHeaders(n *node) (names []string) {
	for _, item := range p.Items(n) {
		text, ok := p.Text(item, "an ignored header")
		name := http.CanonicalHeaderKey(text)
		switch {
		case !ok:
		case !httpguts.ValidHeaderFieldName(name) || strings.Contains(name, "*"):
			p.Fail(item, "write each whole name, like [X-Trace, X-Build]", "%.64q is not the name of a header", text)
		case name == "Authorization" || name == "Cookie":
			p.Fail(
				item,
				"if the answers are the same for all callers, say public: true",
				"%s identifies callers, so it cannot be ignored",
				name,
			)
		case httpcache.RoleOf(name) == httpcache.Target:
			p.Fail(item, "remove it from the list", "%s changes what is asked for, so it cannot be ignored", name)
		default:
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (p *parser) parseIDs(index int, n *node) *IDs {
	if n == nil {
		return nil
	}
	fields := p.Fields(n, "valid_ids", "segment", "file", "url", "reload", "false_positives")
	ids := &IDs{
		File: p.path(
			fields["file"],
			"file",
		),
		Reload: p.timeout(fields["reload"], "reload", 10*time.Minute),
		line:   n.Line,
		column: n.Column,
		FalsePositives: policy.ReadPercent(
			&p.Reader,
			fields["false_positives"],
			"false_positives",
			tiers.DefaultFalsePositives,
		),
	}
	if fields["url"] != nil {
		ids.URL = p.parseURL(fields["url"]).String()
	}
	if (ids.File == "") == (fields["url"] == nil) {
		p.Fail(n, "write it like {segment: id, file: ids.txt}", "valid_ids needs one of file and url")
	}
	segment, _ := p.Text(fields["segment"], "segment")
	ids.Segment = cmp.Or(segment, "id")
	if !p.Selector.Captures(index, ids.Segment) {
		p.Fail(
			n,
			"write the path like /products/{"+ids.Segment+"}, or name another segment",
			"the route's path has no segment {%s} to take the id from",
			ids.Segment,
		)
	}
	return ids
}

func (p *parser) parseFallback(r *Route, index int, n *node) {
	fields := p.section(n, "fallback", "stale", "backup", "static", "message")
	r.HidesErrors, r.Backup = fields != nil, p.upstreamNamed(fields["backup"], "backup")
	r.Message, _ = p.Text(fields["message"], "message")
	if r.Backup == r.Upstream {
		p.Fail(fields["backup"], "name another upstream", "route %q has its own upstream as its backup", r.Name)
	}
	asked := p.Bool(fields["stale"], "stale")
	r.Stale = r.Cache != nil && (asked || fields["stale"] == nil)
	if asked && r.Cache == nil {
		p.Warn(fields["stale"], "give the route a cache", "route %q keeps no copy that could be served stale", r.Name)
	}
	if r.Cache != nil && r.Cache.StaleFor < 0 {
		r.Cache.StaleFor = map[bool]time.Duration{true: time.Hour}[asked]
	}
	if fields["static"] != nil {
		r.Static = p.parseStatic(fields["static"])
		r.Static.ForWrites = r.Static.Status >= http.StatusBadRequest || p.Selector.Named(index, "method") != nil
	}
}

func (p *parser) parseStatic(n *node) *Static {
	fields := p.Fields(n, "static", "status", "content_type", "body")
	s := &Static{Status: p.Int(fields["status"], "status", 200, 599, http.StatusOK)}
	s.Body, _ = p.Text(fields["body"], "body")
	kind, _ := p.Text(fields["content_type"], "content_type")
	s.ContentType = cmp.Or(kind, "text/plain; charset=utf-8")
	if !httpguts.ValidHeaderFieldValue(kind) {
		p.Fail(
			fields["content_type"],
			"write it like application/json",
			"content_type has a character that a header cannot carry",
		)
	}
	if s.Body != "" && slices.Contains([]int{http.StatusNoContent, http.StatusNotModified}, s.Status) {
		p.Fail(fields["body"], "remove it, or change the status", "an answer with status %d has no body", s.Status)
	}
	return s
}
