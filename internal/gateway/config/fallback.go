package config

import (
	"cmp"
	"net/http"
	"slices"
	"time"

	"golang.org/x/net/http/httpguts"
)

func (p *parser) parseFallback(r *Route, index int, n *node) {
	fields := p.section(n, "fallback", "stale", "backup", "static", "message")
	r.HidesErrors = fields != nil
	r.Backup = p.upstreamNamed(fields["backup"], "backup")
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
		// stale_for was not given. Copies are then kept past their lifetime only with stale: true.
		r.Cache.StaleFor = 0
		if asked {
			r.Cache.StaleFor = time.Hour
		}
	}
	if fields["static"] != nil {
		r.Static = p.parseStatic(fields["static"])
		r.Static.ForWrites = r.Static.Status >= http.StatusBadRequest || p.Selector.Patterns(index, "method") != nil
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
