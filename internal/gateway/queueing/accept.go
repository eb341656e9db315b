package queueing

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httputil"
	"slices"
	"strconv"
	"strings"

	"github.com/weirhq/weir/internal/agent/stats"
	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/gateway/routing"
	"github.com/weirhq/weir/internal/gateway/upstream"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/httpattrs"
	"github.com/weirhq/weir/internal/queue/jobs"
)

const (
	// KeyHeader carries the idempotency key, both from the client and to the upstream.
	KeyHeader  = "Idempotency-Key"
	maxKeySize = 255
	// attributeHeaderPrefix starts the headers that give the upstream the caller's verified
	// attributes.
	attributeHeaderPrefix = "Weir-Attribute-"
)

// Rewriter makes the request that an upstream would get if it were not queued. *proxy.Handler
// implements it.
type Rewriter interface {
	// Rewrite turns p.Out into the request that an upstream would get, except for its address.
	Rewrite(r *pipeline.Request, p *httputil.ProxyRequest)
}

// Stage is the stage that stores a route's requests in its queue. It is safe for concurrent use.
type Stage struct {
	Queue *Queue
	// Engine supplies the policy, which says which attributes are secret and must not be stored.
	Engine *engine.Engine
	// Rewriter supplies the X-Forwarded- headers, for a queue that stores them.
	Rewriter Rewriter
	// Activity is told of requests that a full queue refuses. It may be nil.
	Activity *stats.Recorder
}

// Serve stores a request that the queue takes, and only then responds with 202 and the job's
// location. It passes any other request to next.
func (s Stage) Serve(r *pipeline.Request, next pipeline.Handler) {
	if !r.IsQueued {
		next.Serve(r)
		return
	}
	r.In.Body = r.WithIdleTimeout(r.In.Body)
	submission, err := s.read(r)
	if problem, ok := errors.AsType[httperr.Problem](err); ok {
		refuse(r, problem)
		return
	}
	holder, id, isRepeat, err := s.enqueue(r, submission)
	status := jobs.Status{State: jobs.Queued}
	if isRepeat {
		status, err = holder.Status(r.In.Context(), id)
	}
	if err != nil {
		s.sendFailure(r, err)
		return
	}
	s.Queue.refusals.Note(nil)
	r.Source = routing.FromQueue
	r.Status = http.StatusAccepted
	r.Label()
	header := r.Writer.Header()
	header["Location"] = []string{jobsPath + holder.name + "/" + id}
	if isRepeat {
		header.Set("Idempotent-Replayed", "true")
	}
	sendJob(r.Writer, http.StatusAccepted, id, status)
}

// read reads the request, and returns the job to submit. Any error is an httperr.Problem.
func (s Stage) read(r *pipeline.Request) (submission jobs.Submission, err error) {
	keys := r.In.Header[KeyHeader]
	// The standard has the key in quotes, and most clients send it without.
	key := strings.TrimSuffix(strings.TrimPrefix(r.In.Header.Get(KeyHeader), `"`), `"`)
	if keys != nil && (len(keys) > 1 || key == "" || len(key) > maxKeySize) {
		detail := fmt.Sprintf("A request may have one Idempotency-Key, of 1 to %d bytes.", maxKeySize)
		return submission, httperr.New(http.StatusBadRequest, detail)
	}
	body, err := readBody(r)
	if err != nil {
		return submission, err
	}
	p, _ := s.Engine.Policy()
	stored := storedRequest{
		method: r.In.Method,
		host:   r.In.Host,
		path:   r.Path,
		query:  r.WithoutSecrets(r.In.URL.RawQuery, p),
		header: s.headerToStore(r),
		body:   body,
	}
	submission.Body = stored.encode()
	who := callerOf(r, p)
	// Many callers may share an address, so an address alone names no caller.
	if who.basis != byAddress || who.isNarrowed {
		submission.Caller = string(who.narrow)
	}
	if keys != nil {
		submission.Idempotency = onceOf(r, key, &stored, who)
	}
	return submission, nil
}

// readBody reads the request's body, up to the queue's max_body. Any error is an httperr.Problem.
func readBody(r *pipeline.Request) (body []byte, err error) {
	maxSize := r.Route.Queue.MaxBody
	if r.In.ContentLength <= maxSize {
		body, err = io.ReadAll(http.MaxBytesReader(r.Writer, r.In.Body, maxSize))
	}
	if r.In.ContentLength > maxSize || errors.As(err, new(*http.MaxBytesError)) {
		detail := fmt.Sprintf("A queued request's body may have at most %d bytes.", maxSize)
		return nil, httperr.New(http.StatusRequestEntityTooLarge, detail)
	}
	if err != nil {
		return nil, httperr.New(http.StatusBadRequest, "The request could not be read.")
	}
	return body, nil
}

// headerToStore returns the headers that the queue is configured to keep, any method overrides, the
// caller's verified attributes, and the name of the upstream.
func (s Stage) headerToStore(r *pipeline.Request) http.Header {
	names := r.Route.Queue.Headers
	forwarded := r.In.Header
	if slices.ContainsFunc(names, func(name string) bool { return strings.HasPrefix(name, "X-Forwarded-") }) {
		out := r.In.Clone(r.In.Context())
		s.Rewriter.Rewrite(r, &httputil.ProxyRequest{In: r.In, Out: out})
		forwarded = out.Header
	}
	stored := http.Header{}
	for _, name := range names {
		if values := forwarded[name]; values != nil {
			stored[name] = values
		}
	}
	// Without the method overrides, the upstream would carry out another operation.
	for _, name := range methodOverrideHeaders(r.In.Header) {
		stored[name] = r.In.Header[name]
	}
	for pair := range slices.Chunk(r.Caller.Vouched, 2) {
		stored.Set(attributeHeaderPrefix+strings.ReplaceAll(pair[0], "_", "-"), upstream.Escape(pair[1], "%"))
	}
	stored.Set(acceptedForHeader, r.Route.Upstream.Name)
	return stored
}

// methodOverrideHeaders returns the sorted names of the headers that name another method.
func methodOverrideHeaders(header http.Header) (names []string) {
	for name := range header {
		if httpattrs.IsOverrideHeader(name) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// enqueue stores the job unless it repeats an earlier one, and returns the queue that holds it. For
// a repeat, that may be the queue from before the route was renamed. It blocks on the broker.
func (s Stage) enqueue(r *pipeline.Request, job jobs.Submission) (holder *Queue, id string, isRepeat bool, err error) {
	ctx := r.In.Context()
	if job.Idempotency != nil {
		holder, id, err = s.findRepeat(ctx, r.Route, job.Idempotency)
		if err != nil || holder != nil {
			return holder, id, err == nil, err
		}
	}
	id, isRepeat, err = s.Queue.Enqueue(ctx, job)
	return s.Queue, id, isRepeat, err
}

// findRepeat looks for a request's idempotency key in the other queues that may have taken the same
// request before its route was renamed. It returns a nil queue if none has the key.
func (s Stage) findRepeat(
	ctx context.Context,
	route *routing.Route,
	once *jobs.IdempotencyKey,
) (*Queue, string, error) {
	m := s.Queue.manager
	if !m.census.hasListed.Load() {
		if err := s.Queue.Ready(ctx); err != nil {
			return nil, "", err
		}
		// A broker that is up and will not list its queues must not keep this queue from working.
		_ = m.census.await(ctx)
		if err := ctx.Err(); err != nil {
			return nil, "", err
		}
		m.census.hasListed.Store(true)
	}
	isReused := false
	for _, q := range *m.queues.Load() {
		if q == s.Queue {
			continue
		}
		id, err := findFormerKey(ctx, q, route, once)
		switch {
		case errors.Is(err, jobs.ErrKeyReused):
			isReused = true
		case !errors.Is(err, jobs.ErrNotFound):
			return q, id, err
		}
	}
	if !isReused {
		return nil, "", nil
	}
	// The route's own queue may have taken this request before the other queue was retired.
	id, err := s.Queue.Find(ctx, once)
	if errors.Is(err, jobs.ErrNotFound) {
		err = jobs.ErrKeyReused
	}
	return s.Queue, id, err
}

// findFormerKey looks in q for a key that came to route, if q may once have been that route's
// queue. Otherwise it returns jobs.ErrNotFound.
func findFormerKey(
	ctx context.Context,
	q *Queue,
	route *routing.Route,
	once *jobs.IdempotencyKey,
) (id string, err error) {
	to := q.target.Load()
	if to == nil {
		return "", jobs.ErrNotFound
	}
	if !to.isRetired {
		return q.FindFormer(ctx, route.Match, once)
	}
	hasSameOrigin := func(other *routing.Route) bool { return other != nil && other.Origin.Name == route.Origin.Name }
	if to.route != nil && !hasSameOrigin(to.route) && !hasSameOrigin(to.former) {
		return "", jobs.ErrNotFound
	}
	if survey := q.survey.Load(); survey != nil && !survey.HasKeys {
		return "", jobs.ErrNotFound
	}
	id, err = q.Find(ctx, once)
	// An idempotency key is scoped to one route, so another route's use of the key is no conflict.
	if errors.Is(err, jobs.ErrKeyReused) && !to.isSucceededBy(route) {
		return "", jobs.ErrNotFound
	}
	return id, err
}

// sendFailure responds to a request that could not be stored because of err.
func (s Stage) sendFailure(r *pipeline.Request, err error) {
	switch {
	case r.IsClientGone():
		panic(http.ErrAbortHandler)
	case errors.Is(err, jobs.ErrKeyReused):
		refuse(r, httperr.New(http.StatusUnprocessableEntity, "This Idempotency-Key was used for a different request."))
	case errors.Is(err, jobs.ErrNotFound):
		const detail = "This Idempotency-Key was used for the same request, whose answer is no longer kept. " +
			"It was not queued again."
		refuse(r, httperr.New(http.StatusGone, detail))
	case errors.Is(err, jobs.ErrTooLarge):
		refuse(r, httperr.New(http.StatusRequestEntityTooLarge, "The request is too large to be queued."))
	case errors.Is(err, jobs.ErrFull):
		s.Queue.refusals.Note(err)
		if s.Activity != nil {
			s.Activity.Answered(r.Limits.Labels(), stats.UpstreamResult{Shed: true})
		}
		refuseForNow(r, "queue_full", "The queue is full, and this request was not taken. Try again later.")
	default:
		s.Queue.refusals.Note(err)
		const detail = "The request could not be queued for certain. " +
			"Try again with the same Idempotency-Key, if it had one."
		refuseForNow(r, "queue_unavailable", detail)
	}
}

func refuse(r *pipeline.Request, problem httperr.Problem) {
	r.Source = routing.FromNowhere
	r.Status = problem.Status
	r.Label()
	r.Errors.SendError(r, problem, 0)
}

// refuseForNow responds with a 503 that asks for a retry. If the route has a message configured, it
// is sent in place of detail.
func refuseForNow(r *pipeline.Request, cause, detail string) {
	problem := wire.Denial(decision.Overloaded, nil)
	problem.Detail = cmp.Or(r.Route.Message, detail)
	r.Source = routing.FromNowhere
	r.Status = problem.Status
	r.Label()
	// Callers that were refused together should not come back together.
	r.Writer.Header().Set("Retry-After", strconv.Itoa(1+rand.IntN(5)))
	r.Writer.Header().Set(pipeline.CauseHeader, cause)
	r.Errors.SendError(r, problem, 0)
}
