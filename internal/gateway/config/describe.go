package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/limit/policy"
)

// Summary describes a route in words, for an operator to read.
type Summary struct {
	Name     string   `json:"name"`
	Upstream string   `json:"upstream"`
	Notes    []string `json:"notes"`
}

// Summaries returns a Summary of each route, which says what the route does and the longest that it
// makes a client wait.
func (c *Config) Summaries() (all []Summary) {
	for _, r := range c.Routes {
		s := Summary{Name: r.Name, Upstream: r.Upstream.Name}
		if r.Require != nil {
			s.Notes = append(s.Notes, "answers 401 without a verified "+strings.Join(r.Require, " and "))
		}
		if r.Cache != nil {
			s.Notes = append(s.Notes, r.Cache.describe())
		}
		if r.Queue != nil {
			s.Notes = append(s.Notes, r.Queue.describe()...)
		}
		if r.LLM != nil {
			s.Notes = append(s.Notes, r.LLM.describe()...)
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
			chain := strings.Join(r.describeFallbacks(), ", else ")
			s.Notes = append(s.Notes, fmt.Sprintf("on a failure, gives within %v: %s", r.Timeout, chain))
		}
		all = append(all, s)
	}
	return all
}

func (c *Cache) describe() string {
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

// describeFallbacks returns a phrase for each step of the route's fallback chain, in order.
func (r *Route) describeFallbacks() (steps []string) {
	if r.Stale && r.Cache.StaleFor > 0 {
		steps = append(steps, "a copy stale by up to "+policy.SpanWords(r.Cache.StaleFor))
	}
	for _, s := range r.LLM.fallbacks() {
		steps = append(steps, s.describe())
	}
	if r.Backup != nil && r.LLM == nil {
		steps = append(steps, r.Backup.Name+"'s answer")
	}
	if r.Static != nil {
		return append(steps, fmt.Sprint("a static ", r.Static.Status))
	}
	if !r.HidesErrors {
		steps = append(steps, "the upstream's own 5xx")
	}
	return append(steps, "a 503")
}

func (l *LLM) describe() []string {
	notes := []string{
		fmt.Sprintf(
			"meters tokens, reserving up to %d for an answer with no cap, and against a budget the longest that it can be; of other endpoints, passes %d and refuses the rest",
			l.DefaultOutput,
			l.unmetered,
		),
	}
	if l.Prices != nil {
		notes = append(notes, fmt.Sprintf("charges %s, by %d prices", l.money, len(l.Prices)))
	}
	if l.MaxWait > 0 {
		notes = append(notes, "holds a call for up to "+policy.SpanWords(l.MaxWait)+" for its turn")
	}
	return notes
}

func (s *ModelFallback) describe() string {
	words := s.Upstream.Name + "'s answer"
	if s.Model != "" {
		words = fmt.Sprintf("that of %s at %s", policy.Printable(s.Model), s.Upstream.Name)
	}
	if s.For != nil {
		words += " (for " + strings.Join(slices.Sorted(maps.Keys(s.For)), " or ") + ")"
	}
	return words
}

func (q *Queue) describe() []string {
	what := "writes"
	pace := fmt.Sprintf("%d at once", q.Concurrency)
	if q.takesAll {
		what = "every request"
	}
	notes := []string{""}
	if q.Rate != "" {
		pace = q.Rate + ", " + pace
		slowest := time.Duration(float64(q.Concurrency) / q.PerSecond * float64(time.Second))
		if slowest < time.Second {
			notes = append(notes, fmt.Sprintf(
				"keeps that rate only while the upstream answers within %v; for a slower one, raise concurrency",
				slowest.Round(100*time.Microsecond),
			))
		}
		inTime := q.PerSecond * q.Deadline.Seconds()
		if inTime < float64(q.MaxDepth) {
			notes = append(notes, fmt.Sprintf(
				"beyond the first %.0f jobs, accepts some that will pass their deadline; lower max_depth to refuse those",
				inTime,
			))
		}
	}
	notes[0] = fmt.Sprintf(
		"queues %s, up to %d, and delivers at most %s, with %d attempts within %s",
		what,
		q.MaxDepth,
		pace,
		q.Attempts,
		policy.SpanWords(q.Deadline),
	)
	return notes
}
