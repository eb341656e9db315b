package config

import (
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/gateway/rfc9111"
	"github.com/weirhq/weir/internal/limit/pace"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/queue/jobs"
)

// maxQueuedBody bounds a stored body, so that a job also has room for the request's target and
// headers.
const maxQueuedBody = 768 << 10

// Queue has the settings of a route's job queue.
type Queue struct {
	jobs.Settings
	Pace
	// TakesReads is true if the route matches only safe methods such as GET, which are then queued
	// too.
	TakesReads bool
	// MaxBody is the size of the largest request body that is queued, in bytes.
	MaxBody int64
	// MaxAnswer is the most bytes of a response body that are stored with a job's result.
	MaxAnswer int64
	// Headers names the request headers that are stored with a job.
	Headers []string
	// Attributes names the caller's attributes that are stored with a job and passed on to the
	// upstream.
	Attributes []string
	// Credentials names the headers that tell callers apart, whether or not they are stored.
	Credentials []string
	// Compared names the stored headers whose values must be the same when an idempotency key is
	// used again.
	Compared []string
	// FinalStatuses lists further response statuses that end a job without a retry, besides those
	// that do on every route. Each is a code such as 404, or a class such as 3xx.
	FinalStatuses []string

	// takesAll is true if every request that matches the route is queued.
	takesAll     bool
	attributesAt []*yamlfile.Node
}

// Pace holds the delivery settings of a queue that a running worker cannot change.
type Pace struct {
	// Rate is the most deliveries in a period as the file gives it, such as 2000/s, or is empty.
	Rate string
	// PerSecond is Rate as a number of deliveries per second.
	PerSecond float64
	// Concurrency is the most deliveries in flight, and Attempts the most attempts for one job.
	Concurrency, Attempts int
	// Backoff is the delay before the first retry, and MaxBackoff the longest delay before any.
	Backoff, MaxBackoff time.Duration
}

// Takes reports whether a request with the given method is queued. It returns false if q is nil.
func (q *Queue) Takes(method string) bool {
	return q != nil && (q.TakesReads || !rfc9111.IsSafe(method))
}

func (p *parser) parseQueue(r *Route, index int, route yamlfile.Fields) {
	n := route["queue"]
	fields := p.section(n, "queue",
		"rate", "concurrency", "attempts", "backoff", "max_backoff", "deadline", "keep", "dead_for",
		"max_depth", "max_body", "max_answer", "headers", "attributes", "final_statuses")
	if fields == nil {
		return
	}
	if route["name"] == nil {
		p.Fail(n, "add one, like name: orders", "a route with a queue needs a name, under which its jobs are stored")
	}
	methods := p.Selector.Patterns(index, "method")
	isUnsafe := func(method string) bool { return !rfc9111.IsSafe(method) }
	defaults := jobs.Settings{}.WithDefaults()
	q := &Queue{
		Settings: jobs.Settings{
			MaxDepth: int64(p.Int(fields["max_depth"], "max_depth", 1, 1<<31-1, int(defaults.MaxDepth))),
			Deadline: p.timeout(fields["deadline"], "deadline", defaults.Deadline),
			Keep:     p.retention(fields["keep"], "keep", defaults.Keep),
			DeadFor:  p.retention(fields["dead_for"], "dead_for", defaults.DeadFor),
		},
		Pace:          p.parsePace(n, fields),
		TakesReads:    methods != nil && !slices.ContainsFunc(methods, isUnsafe),
		MaxBody:       p.size(fields["max_body"], "max_body", maxQueuedBody, 256<<10),
		MaxAnswer:     p.size(fields["max_answer"], "max_answer", maxQueuedBody, 64<<10),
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
	q.takesAll = q.TakesReads || methods != nil && !slices.ContainsFunc(methods, rfc9111.IsSafe)
	if q.takesAll && (r.Backup != nil || r.Static != nil) {
		p.Warn(
			route["fallback"],
			"remove it, but for any message",
			"route %q queues every request, and a queued one gets no backup or static answer",
			r.Name,
		)
	}
}

// retention reads a duration of at least a second, and returns fallback if n is absent.
func (p *parser) retention(n *node, what string, fallback time.Duration) time.Duration {
	d := policy.ReadSpan(&p.Reader, n, what, fallback)
	if d < time.Second {
		p.Fail(n, "write at least 1s", "%s is too short", what)
	}
	return d
}

func (p *parser) parsePace(n *node, fields yamlfile.Fields) (parsed Pace) {
	span := func(key string) (d time.Duration) {
		if fields[key] != nil {
			d = p.timeout(fields[key], key, time.Second)
		}
		return d
	}
	o := jobs.WorkOptions{
		Concurrency: p.Int(fields["concurrency"], "concurrency", 1, jobs.MaxConcurrency, 0),
		Attempts:    p.Int(fields["attempts"], "attempts", 1, jobs.MaxAttempts, 0),
		Backoff:     span("backoff"),
		MaxBackoff:  span("max_backoff"),
	}.WithDefaults()
	parsed = Pace{Concurrency: o.Concurrency, Attempts: o.Attempts, Backoff: o.Backoff, MaxBackoff: o.MaxBackoff}
	if parsed.MaxBackoff < parsed.Backoff {
		p.Fail(fields["max_backoff"], "raise it, or lower backoff", "max_backoff is shorter than backoff")
	}
	var err error
	parsed.Rate, _ = p.Text(fields["rate"], "rate")
	parsed.PerSecond, err = pace.CheckRate(parsed.Rate)
	if err != nil {
		cause, remedy, _ := strings.Cut(err.Error(), "; ")
		p.Fail(fields["rate"], remedy, "rate: %s", cause)
	} else if parsed.Rate == "" && (fields["rate"] != nil || fields["concurrency"] == nil) {
		p.Fail(
			n,
			"write it like {rate: 2000/s}, or {concurrency: 8}",
			"a queue needs the pace that its upstream can take",
		)
	}
	return parsed
}
