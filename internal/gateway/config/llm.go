package config

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/llm"
)

const (
	defaultMoney = "usd"
	// modelTimeout is that of the providers' own SDKs.
	modelTimeout = 10 * time.Minute
)

// LLM is a route's metering of calls to models.
type LLM struct {
	// Prices is nil without a table, and Models if any is allowed.
	Prices llm.Models[*llm.Price]
	Models llm.Models[bool]
	// Unmetered has the other endpoints that may be called.
	Unmetered                           *policy.Selector
	Standbys                            []Standby
	DefaultOutput, MediaTokens, MaxBody int64
	// MaxOutput has the longest answer of the models for which that is stated.
	MaxOutput llm.Models[int64]
	// MaxWait is how long a call may be held for its turn.
	MaxWait time.Duration
	// HasDeadline says that the route's timeout was given. Otherwise each try has its upstream's.
	HasDeadline bool
	// AsksForUsage is false for a server that refuses stream_options.
	AsksForUsage bool
	// Tenant is the attribute that usage is recorded by.
	Tenant string

	money        string
	at, tenantAt *node
	unmetered    int
}

// Standby takes a call that has failed.
type Standby struct {
	// For is nil for every model, and Model empty for the one that was asked for.
	For      llm.Models[bool]
	Model    string
	Upstream *Upstream
}

func (l *LLM) standbys() []Standby {
	if l == nil {
		return nil
	}
	return l.Standbys
}

// Takes reports whether it stands by for that model.
func (s *Standby) Takes(model string) bool {
	_, ok := s.For.Find(model)
	return ok || s.For == nil
}

// modelUpstreams names those that a route with llm calls. It comes before any is read, and notes no fault.
func modelUpstreams(routes *node) (names []string) {
	var quiet yamlfile.Reader
	get := func(n *node, key string) *node {
		pairs := quiet.Pairs(n, "")
		if i := slices.IndexFunc(pairs, func(pair yamlfile.Pair) bool { return pair.Key.Value == key }); i >= 0 {
			return pairs[i].Value
		}
		return nil
	}
	for _, route := range quiet.Items(routes) {
		section := get(route, "llm")
		if section == nil || !yamlfile.IsMap(section) && !quiet.Bool(section, "") {
			continue
		}
		found := []*node{get(route, "upstream"), get(get(route, "fallback"), "backup")}
		for _, standby := range quiet.Items(get(section, "fallback")) {
			found = append(found, get(standby, "upstream"))
		}
		for _, n := range found {
			name, _ := quiet.Text(n, "")
			names = append(names, name)
		}
	}
	return names
}

func (p *parser) parseLLM(r *Route, index int, route yamlfile.Fields) {
	fields := p.section(
		route["llm"],
		"llm",
		"prices",
		"models",
		"unmetered",
		"fallback",
		"default_output",
		"max_output",
		"media_tokens",
		"max_body",
		"max_wait",
		"ask_for_usage",
		"tenant",
	)
	if fields == nil {
		return
	}
	l := &LLM{
		Models: p.parseModels(
			fields["models"],
		),
		MaxBody:       p.size(fields["max_body"], "max_body", llm.MaxBody, llm.MaxBody),
		at:            route["llm"],
		tenantAt:      fields["tenant"],
		DefaultOutput: int64(p.Int(fields["default_output"], "default_output", 1, 10_000_000, llm.DefaultOutput)),
		MediaTokens:   int64(p.Int(fields["media_tokens"], "media_tokens", 0, 10_000_000, llm.DefaultMedia)),
		MaxWait:       policy.ReadSpan(&p.Reader, fields["max_wait"], "max_wait", 0),
		AsksForUsage:  fields["ask_for_usage"] == nil || p.Bool(fields["ask_for_usage"], "ask_for_usage"),
	}
	tenant, _ := p.Text(fields["tenant"], "tenant")
	r.LLM, l.Tenant = l, cmp.Or(tenant, "tenant")
	if !slices.Contains(p.Money, defaultMoney) {
		p.Money = append(p.Money, defaultMoney)
	}
	p.warnOfTwoVersions(r, p.Selector.Named(index, "path"))
	p.parsePrices(l, fields["prices"])
	l.MaxOutput = p.parseMaxOutput(fields["max_output"])
	p.parseUnmetered(l, fields["unmetered"])
	for _, n := range p.Items(fields["fallback"]) {
		l.Standbys = append(l.Standbys, p.parseStandby(r, n))
	}
	if r.Backup != nil {
		l.Standbys = append(l.Standbys, Standby{Upstream: r.Backup})
	}
	l.HasDeadline = route["timeout"] != nil
	if !l.HasDeadline {
		r.Timeout = r.OriginTime
		for _, s := range l.Standbys {
			r.Timeout += s.Upstream.Timeout + s.Upstream.MaxWait
		}
	}
	for _, key := range []string{"cache", "queue"} {
		if route[key] != nil {
			p.Fail(
				route[key],
				"remove it, or give those requests a route of their own",
				"a route with llm cannot have a %s",
				key,
			)
		}
	}
}

func (p *parser) parseModel(n *node, takesStar bool) string {
	name, ok := p.Text(n, "a model")
	if stem := strings.TrimSuffix(
		name,
		"*",
	); ok &&
		(!llm.IsModel(name) || strings.Contains(stem, "*") || stem != name && !takesStar) {
		p.Fail(
			n,
			map[bool]string{true: "write a name, or its start and then *", false: "write its whole name"}[takesStar],
			"%.64q cannot name a model here",
			name,
		)
	}
	return name
}

func (p *parser) parseModels(n *node) (models llm.Models[bool]) {
	if n != nil {
		models = llm.Models[bool]{}
	}
	for _, item := range p.Items(n) {
		models[p.parseModel(item, true)] = true
	}
	return models
}

// parseMaxOutput reads one number for all models, or a number for each.
func (p *parser) parseMaxOutput(n *node) llm.Models[int64] {
	if n == nil {
		return nil
	}
	if !yamlfile.IsMap(n) {
		return llm.Models[int64]{"*": p.tokens(n, "max_output", llm.MaxOutput)}
	}
	longest := llm.Models[int64]{}
	for _, model := range p.Pairs(n, "max_output") {
		p.needValue(model, "write the most tokens of one answer")
		longest[p.parseModel(model.Key, true)] = p.tokens(model.Value, "max_output", llm.MaxOutput)
	}
	return longest
}

func (p *parser) parseStandby(r *Route, n *node) Standby {
	fields := p.Fields(n, "a model's fallback", "for", "model", "upstream")
	named := p.upstreamNamed(fields["upstream"], "upstream")
	s := Standby{
		For:      p.parseModels(fields["for"]),
		Model:    p.parseModel(fields["model"], false),
		Upstream: cmp.Or(named, r.Upstream),
	}
	for name := range s.For {
		if r.LLM.Prices != nil && !r.LLM.Prices.Overlaps(name) {
			p.Warn(
				fields["for"],
				"check its spelling, or add it to prices",
				"this fallback is for %.64q, which has no price",
				name,
			)
		}
	}
	if _, isPriced := r.LLM.Prices.Find(s.Model); s.Model == "" && (fields["upstream"] == nil || named == r.Upstream) {
		p.Fail(
			n,
			"write it like {for: large, model: small}, or name another upstream",
			"this fallback would make the same call again",
		)
	} else if s.Model != "" && r.LLM.Prices != nil && !isPriced {
		p.Warn(
			fields["model"],
			"add it to prices",
			"%.64q has no price, so it is passed over where a limit in %s applies",
			s.Model,
			r.LLM.money,
		)
	}
	return s
}

func (p *parser) parseUnmetered(l *LLM, n *node) {
	matches := p.Items(n)
	for i, item := range matches {
		// A path by itself is for reading.
		if !yamlfile.IsMap(item) {
			matches[i] = yamlfile.Map(
				item,
				yamlfile.Scalar("method"),
				yamlfile.Scalar(http.MethodGet),
				yamlfile.Scalar("path"),
				item,
			)
		}
	}
	l.Unmetered = policy.NewSelector(&p.Reader, matches)
	l.unmetered = len(matches)
	for i, match := range matches {
		paths := l.Unmetered.Named(i, "path")
		if paths == nil {
			p.Fail(match, "write it like {method: POST, path: /v1/moderations}", "an unmetered endpoint needs a path")
		}
		isMetered := func(path string) bool { return llm.APIOf(path) != llm.Unknown }
		if methods := l.Unmetered.Named(
			i,
			"method",
		); slices.ContainsFunc(paths, isMetered) &&
			(methods == nil || slices.Contains(methods, http.MethodPost)) {
			p.Warn(match, "remove it, or list it only for GET", "a POST to this endpoint is always metered")
		}
	}
}

// warnOfTwoVersions finds an SDK's base URL that was given as the upstream's.
func (p *parser) warnOfTwoVersions(r *Route, paths []string) {
	takesV1 := paths == nil ||
		slices.ContainsFunc(paths, func(path string) bool { return strings.HasPrefix(path, "/v1") })
	if takesV1 && r.Upstream.URL != nil && strings.HasSuffix(r.Upstream.URL.Path, "/v1") {
		p.Warn(
			r.LLM.at,
			"end its url before /v1, unless callers leave that out",
			"upstream %q gets a call to /v1/… as /v1/v1/…",
			r.Upstream.Name,
		)
	}
}

// warnOfRelays finds a way to a provider that is not metered.
func (p *parser) warnOfRelays(items []*node) {
	for i, r := range p.Routes {
		if r.LLM == nil && slices.Contains(p.modelUpstreams, r.Upstream.Name) {
			p.Warn(
				items[i],
				"give it llm, and list other endpoints there as unmetered",
				"route %q reaches %q without metering its tokens",
				r.Name,
				r.Upstream.Name,
			)
		}
	}
}

func (l *LLM) words() []string {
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

func (s *Standby) words() string {
	words := s.Upstream.Name + "'s answer"
	if s.Model != "" {
		words = fmt.Sprintf("that of %s at %s", policy.Printable(s.Model), s.Upstream.Name)
	}
	if s.For != nil {
		words += " (for " + strings.Join(slices.Sorted(maps.Keys(s.For)), " or ") + ")"
	}
	return words
}
