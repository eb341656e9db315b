package config

import (
	"cmp"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/weirhq/weir/internal/cache/tiers"
	"github.com/weirhq/weir/internal/gateway/rfc9111"
	"github.com/weirhq/weir/internal/limit/policy"
)

func (p *parser) parseCache(index int, n *node) *Cache {
	fields := p.section(n, "cache",
		"ttl", "stale_for", "negative_ttl", "public", "ignore_headers", "max_body", "memory", "valid_ids")
	if fields == nil {
		return nil
	}
	span := func(key string, fallback time.Duration) time.Duration {
		return policy.ReadSpan(&p.Reader, fields[key], key, fallback)
	}
	c := &Cache{
		Rules: rfc9111.Rules{
			TTL:         span("ttl", 0),
			StaleFor:    span("stale_for", -1), // parseFallback replaces -1 with the default
			NegativeTTL: span("negative_ttl", 30*time.Second),
			Public:      p.Bool(fields["public"], "public"),
		},
		Memory: p.size(fields["memory"], "memory", 1<<40, tiers.DefaultMaxBytes),
		IDs:    p.parseIDs(index, fields["valid_ids"]),
	}
	c.IgnoreHeaders = p.parseIgnoredHeaders(fields["ignore_headers"])
	c.MaxBody = p.size(fields["max_body"], "max_body", 16<<20, min(1<<20, c.Memory))
	if c.MaxBody > c.Memory {
		p.Fail(fields["max_body"], "lower it, or raise memory", "max_body is larger than the cache's memory")
	}
	return c
}

// parseIgnoredHeaders returns the sorted, canonical names of the ignored headers, so that their
// spelling and order do not change the cache's keys.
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
		case rfc9111.RoleOf(name) == rfc9111.Target:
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
		File:   p.path(fields["file"], "file"),
		Reload: p.timeout(fields["reload"], "reload", 10*time.Minute),
		line:   n.Line,
		column: n.Column,
	}
	ids.FalsePositives = p.percent(fields["false_positives"], "false_positives", tiers.DefaultFalsePositives)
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
