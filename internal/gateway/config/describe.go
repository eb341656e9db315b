package config

import (
	"fmt"
	"strings"

	"github.com/weirhq/weir/internal/limit/policy"
)

// Summary is a route in words.
type Summary struct {
	Name     string   `json:"name"`
	Upstream string   `json:"upstream"`
	Notes    []string `json:"notes"`
}

// Summaries says what each route does, and the longest that it makes a caller wait.
func (c *Config) Summaries() (all []Summary) {
	for _, r := range c.Routes {
		s := Summary{Name: r.Name, Upstream: r.Upstream.Name}
		if r.Require != nil {
			s.Notes = append(s.Notes, "answers 401 without a verified "+strings.Join(r.Require, " and "))
		}
		if r.Cache != nil {
			s.Notes = append(s.Notes, r.Cache.words())
		}
		if r.Queue != nil {
			s.Notes = append(s.Notes, r.Queue.words()...)
		}
		if r.LLM != nil {
			s.Notes = append(s.Notes, r.LLM.words()...)
		}
		if r.FallsBackOnLimit && r.LLM != nil {
			s.Notes = append(s.Notes, "over a limit, falls back to what still fits")
		} else if r.FallsBackOnLimit {
			s.Notes = append(s.Notes, "over a limit, gives a cached or static answer if it has one")
		}
		if r.Upstream.Breaker == nil {
			s.Notes = append(s.Notes, "has no breaker, so a failing upstream gets every request")
		}
		if r.Queue == nil || !r.Queue.takesAll {
			s.Notes = append(
				s.Notes,
				fmt.Sprintf("on a failure, gives within %v: %s", r.Timeout, strings.Join(r.rungs(), ", else ")),
			)
		}
		all = append(all, s)
	}
	return all
}

func (c *Cache) words() string {
	words := "caches only what the upstream gives a lifetime"
	if c.TTL > 0 {
		words = "caches for " + policy.SpanWords(c.TTL) + " unless the upstream says otherwise"
	}
	if c.Public {
		return words + ", one copy for all callers"
	}
	words += ", never with a cookie, and apart for each caller by every header but the ordinary ones of browsers, proxies and tracing"
	if len(c.IgnoreHeaders) > 0 {
		words += ", and " + strings.Join(c.IgnoreHeaders, ", ")
	}
	return words + "; if the upstream says public, only by Authorization and the policy's attributes"
}

func (r *Route) rungs() (rungs []string) {
	if r.Stale && r.Cache.StaleFor > 0 {
		rungs = append(rungs, "a copy stale by up to "+policy.SpanWords(r.Cache.StaleFor))
	}
	for _, s := range r.LLM.standbys() {
		rungs = append(rungs, s.words())
	}
	if r.Backup != nil && r.LLM == nil {
		rungs = append(rungs, r.Backup.Name+"'s answer")
	}
	if r.Static != nil {
		return append(rungs, fmt.Sprint("a static ", r.Static.Status))
	}
	if !r.HidesErrors {
		rungs = append(rungs, "the upstream's own 5xx")
	}
	return append(rungs, "a 503")
}
