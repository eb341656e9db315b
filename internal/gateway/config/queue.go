package config

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/gateway/httpcache"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/queue/jobs"
)

// largestQueued leaves room in a job for a request's target and headers.
const largestQueued = 768 << 10

// perTryPattern finds the headers that a client or a proxy may make anew for each try.
var perTryPattern = regexp.MustCompile(
	`(?i)request-?id|correlation|trace|baggage|\bb3\b|^forwarded$|forwarded-(for|port|server)$|real-ip|retry|attempt|nonce|signature|timestamp|^(x-(amz-|ms-)?)?date$|user-agent`,
)

// Queue is a route's.
type Queue struct {
	jobs.Settings
	Pace
	// TakesReads says that safe methods are queued, since the route matches no other.
	TakesReads         bool
	MaxBody, MaxAnswer int64
	// Headers are those that are stored, and Attributes those that the upstream is told.
	Headers, Attributes []string
	// Credentials are the headers that tell callers apart, stored or not, and Compared the stored ones that a repeat must have too.
	Credentials, Compared []string
	// FinalStatuses end a job on this route, besides those that do on any. Each is like 404 or 3xx.
	FinalStatuses []string

	takesAll     bool
	attributesAt []*yamlfile.Node
}

// Pace is what a worker cannot change while it runs.
type Pace struct {
	Rate                  string
	PerSecond             float64
	Concurrency, Attempts int
	Backoff, MaxBackoff   time.Duration
}

// Takes reports whether a request of that method is queued. A nil queue takes none.
func (q *Queue) Takes(method string) bool {
	return q != nil && (q.TakesReads || !httpcache.IsSafe(method))
}

func (p *parser) parseQueue(r *Route, index int, route yamlfile.Fields) {
	n := route["queue"]
	fields := p.section(
		n,
		"queue",
		"rate",
		"concurrency",
		"attempts",
		"backoff",
		"max_backoff",
		"deadline",
		"keep",
		"dead_for",
		"max_depth",
		"max_body",
		"max_answer",
		"headers",
		"attributes",
		"final_statuses",
	)
	if fields == nil {
		return
	}
	if route["name"] == nil {
		p.Fail(n, "add one, like name: orders", "a route with a queue needs a name, under which its jobs are stored")
	}
	methods := p.Selector.Named(index, "method")
	defaults := jobs.Settings{}.WithDefaults()
	q := &Queue{
		Settings: jobs.Settings{
			MaxDepth: int64(p.Int(fields["max_depth"], "max_depth", 1, 1<<31-1, int(defaults.MaxDepth))),
			Deadline: p.timeout(fields["deadline"], "deadline", defaults.Deadline),
			Keep: p.life(
				fields["keep"],
				"keep",
				defaults.Keep,
			),
			DeadFor: p.life(fields["dead_for"], "dead_for", defaults.DeadFor),
		},
		Pace: p.parsePace(n, fields),
		TakesReads: methods != nil &&
			!slices.ContainsFunc(methods, func(m string) bool { return !httpcache.IsSafe(m) }),
		MaxBody: p.size(
			fields["max_body"],
			"max_body",
			largestQueued,
			256<<10,
		),
		MaxAnswer:     p.size(fields["max_answer"], "max_answer", largestQueued, 64<<10),
		Headers:       p.parseStoredHeaders(fields["headers"]),
		FinalStatuses: p.parseFinalStatuses(fields["final_statuses"]),
	}
	q.Credentials = []string{"Authorization", "X-Api-Key"}
	for _, name := range q.Headers {
		switch {
		case name == "Cookie" || slices.Contains(q.Credentials, name) || perTryPattern.MatchString(name):
		case credentialPattern.MatchString(name):
			q.Credentials = append(q.Credentials, name)
		default:
			q.Compared = append(q.Compared, name)
		}
	}
	r.Queue = q
	if fields["attributes"] == nil {
		q.Attributes = r.Require
	}
	for _, item := range p.Items(fields["attributes"]) {
		name, _ := p.Text(item, "an attribute")
		if !httpguts.ValidHeaderFieldName(name) || policy.IsBuiltIn(name) {
			p.Fail(
				item,
				"name an attribute from a JWT, a lookup or a trusted proxy",
				"%.64q cannot be passed on as one of the caller's attributes",
				name,
			)
		}
		q.Attributes = append(q.Attributes, name)
		q.attributesAt = append(q.attributesAt, item)
	}
	if q.TakesReads && r.Cache != nil {
		p.Fail(route["cache"], "remove one of them", "route %q would queue the same requests that it caches", r.Name)
	}
	q.takesAll = q.TakesReads || methods != nil && !slices.ContainsFunc(methods, httpcache.IsSafe)
	if q.takesAll && (r.Backup != nil || r.Static != nil) {
		p.Warn(
			route["fallback"],
			"remove it, but for any message",
			"route %q queues every request, and a queued one gets no backup or static answer",
			r.Name,
		)
	}
}

func (p *parser) life(n *node, what string, fallback time.Duration) time.Duration {
	d := policy.ReadSpan(&p.Reader, n, what, fallback)
	if d < time.Second {
		p.Fail(n, "write at least 1s", "%s is too short", what)
	}
	return d
}

func (p *parser) parsePace(n *node, fields yamlfile.Fields) (pace Pace) {
	span := func(key string) (d time.Duration) {
		if fields[key] != nil {
			d = p.timeout(fields[key], key, time.Second)
		}
		return d
	}
	o := jobs.WorkOptions{
		Concurrency: p.Int(
			fields["concurrency"],
			"concurrency",
			1,
			jobs.MaxConcurrency,
			0,
		),
		Attempts:   p.Int(fields["attempts"], "attempts", 1, jobs.MaxAttempts, 0),
		Backoff:    span("backoff"),
		MaxBackoff: span("max_backoff"),
	}.WithDefaults()
	pace = (Pace{Concurrency: o.Concurrency, Attempts: o.Attempts, Backoff: o.Backoff, MaxBackoff: o.MaxBackoff})
	if pace.MaxBackoff < pace.Backoff {
		p.Fail(fields["max_backoff"], "raise it, or lower backoff", "max_backoff is shorter than backoff")
	}
	var err error
	pace.Rate, _ = p.Text(fields["rate"], "rate")
	pace.PerSecond, err = jobs.CheckRate(pace.Rate)
	if err != nil {
		cause, remedy, _ := strings.Cut(err.Error(), "; ")
		p.Fail(fields["rate"], remedy, "rate: %s", cause)
	} else if pace.Rate == "" && (fields["rate"] != nil || fields["concurrency"] == nil) {
		p.Fail(
			n,
			"write it like {rate: 2000/s}, or {concurrency: 8}",
			"a queue needs the pace that its upstream can take",
		)
	}
	return pace
}

func (p *parser) parseStoredHeaders(n *node) []string {
	// A body cannot be read without these.
	names := []string{"Content-Type", "Content-Encoding"}
	for _, item := range p.Items(n) {
		text, _ := p.Text(item, "a header")
		name := http.CanonicalHeaderKey(text)
		probe := http.Header{name: {"x"}}
		httpcache.DropHopByHop(probe)
		switch {
		case !httpguts.ValidHeaderFieldName(name) || strings.Contains(name, "*"):
			p.Fail(
				item,
				"write each name in full, like [Accept-Language, X-Request-Id]",
				"%.64q is not a header's name",
				text,
			)
		case len(probe) == 0 || strings.HasPrefix(name, "Weir-") || slices.Contains([]string{"Idempotency-Key", "Host", "Content-Length", "Expect", "Trailer", "Accept-Encoding"}, name):
			p.Fail(item, "remove it", "%s is the gateway's to set on a queued request", name)
		case credentialPattern.MatchString(name):
			p.Warn(
				item,
				"pass on attributes instead, if the upstream can take them",
				"%s may be a credential, and is stored in the clear with its job, even a dead one",
				name,
			)
		}
		names = append(names, name)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (q *Queue) against(r *yamlfile.Reader, p *policy.Policy) {
	for i, at := range q.attributesAt {
		switch name := q.Attributes[i]; {
		case p.IsSecret(name):
			r.Fail(at, "name a column of its lookup", "%s is a secret, so it cannot be stored", name)
		case p.Trust(name) == policy.ClientsWord:
			r.Fail(
				at,
				"list its header under headers",
				"%s is the client's word, so the gateway cannot vouch for it",
				name,
			)
		case lacksSource(p, name):
			r.Warn(at, verifiedSources, "the policy has no source for %s, so the upstream never gets it", name)
		}
	}
}

func (q *Queue) words() []string {
	what := "writes"
	pace := fmt.Sprintf("%d at once", q.Concurrency)
	if q.takesAll {
		what = "every request"
	}
	notes := []string{""}
	if q.Rate != "" {
		pace = q.Rate + ", " + pace
		if slowest := time.Duration(
			float64(q.Concurrency) / q.PerSecond * float64(time.Second),
		); slowest < time.Second {
			notes = append(
				notes,
				fmt.Sprintf(
					"keeps that rate only while the upstream answers within %v; for a slower one, raise concurrency",
					slowest.Round(100*time.Microsecond),
				),
			)
		}
		if inTime := q.PerSecond * q.Deadline.Seconds(); inTime < float64(q.MaxDepth) {
			notes = append(
				notes,
				fmt.Sprintf(
					"beyond the first %.0f jobs, accepts some that will pass their deadline; lower max_depth to refuse those",
					inTime,
				),
			)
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
