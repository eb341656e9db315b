package gateway

import (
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
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/httpattrs"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/queue/jobs"
)

const (
	keyHeader       = "Idempotency-Key"
	attributeHeader = "Weir-Attribute-"
	maxKeySize      = 255
)

// accept stores the request, and only then answers 202.
func (x *exchange) accept() {
	submission, problem := x.readQueued()
	if problem != nil {
		x.refuse(*problem)
		return
	}
	q := x.route.queued
	holder, id, isRepeat, err := x.enqueue(submission)
	status := jobs.Status{State: jobs.Queued}
	if isRepeat {
		status, err = holder.Status(x.in.Context(), id)
	}
	switch {
	case err == nil:
		q.refusals.Note(nil)
		x.source = fromQueue
		x.status = http.StatusAccepted
		header := x.w.Header()
		x.label(header)
		header["Location"] = []string{jobsPath + holder.name + "/" + id}
		if isRepeat {
			header.Set("Idempotent-Replayed", "true")
		}
		sendJob(x.w, http.StatusAccepted, id, status)
	case x.in.Context().Err() != nil:
		panic(http.ErrAbortHandler)
	case errors.Is(err, jobs.ErrKeyReused):
		x.refuse(httperr.New(http.StatusUnprocessableEntity, "This Idempotency-Key was used for a different request."))
	case errors.Is(err, jobs.ErrNotFound):
		x.refuse(
			httperr.New(
				http.StatusGone,
				"This Idempotency-Key was used for the same request, whose answer is no longer kept. It was not queued again.",
			),
		)
	case errors.Is(err, jobs.ErrTooLarge):
		x.refuse(httperr.New(http.StatusRequestEntityTooLarge, "The request is too large to be queued."))
	default:
		q.refusals.Note(err)
		x.refuseForNow(err)
	}
}

// enqueue returns the queue that has the job, which for a repeat may be that of the route's former name.
func (x *exchange) enqueue(s jobs.Submission) (holder *queued, id string, isRepeat bool, err error) {
	ctx := x.in.Context()
	if s.Once != nil {
		holder, id, err = x.findRepeat(ctx, x.route, s.Once)
		if err != nil || holder != nil {
			return holder, id, err == nil, err
		}
	}
	id, isRepeat, err = x.route.queued.Enqueue(ctx, s)
	return x.route.queued, id, isRepeat, err
}

func (x *exchange) refuse(problem httperr.Problem) {
	x.source = fromNowhere
	x.status = problem.Status
	x.label(x.w.Header())
	x.sendProblem(problem)
}

func (x *exchange) refuseForNow(err error) {
	problem := wire.Denial(engine.Overloaded, nil)
	cause := "queue_full"
	problem.Detail = "The queue is full, and this request was not taken. Try again later."
	if !errors.Is(err, jobs.ErrFull) {
		problem.Detail = "The request could not be queued for certain. Try again with the same Idempotency-Key, if it had one."
		cause = "queue_unavailable"
	}
	if x.route.Message != "" {
		problem.Detail = x.route.Message
	}
	x.source = fromNowhere
	x.status = problem.Status
	x.label(x.w.Header())
	// Callers that were refused together should not come back together.
	x.w.Header().Set("Retry-After", strconv.Itoa(1+rand.IntN(5)))
	x.w.Header().Set(causeHeader, cause)
	if cause == "queue_full" && x.Activity != nil {
		x.Activity.Answered(x.call.Labels(), stats.Answer{Shed: true})
	}
	x.sendProblem(problem)
}

func (x *exchange) readQueued() (submission jobs.Submission, problem *httperr.Problem) {
	var s storedRequest
	keys := x.in.Header[keyHeader]
	// The standard has it in quotes, and most clients without.
	key := strings.TrimSuffix(strings.TrimPrefix(x.in.Header.Get(keyHeader), `"`), `"`)
	if keys != nil && (len(keys) > 1 || key == "" || len(key) > maxKeySize) {
		return submission, new(
			httperr.New(
				http.StatusBadRequest,
				fmt.Sprintf("A request may have one Idempotency-Key, of 1 to %d bytes.", maxKeySize),
			),
		)
	}
	most := x.route.Queue.MaxBody
	err := error(&http.MaxBytesError{})
	if x.in.ContentLength <= most {
		s.body, err = io.ReadAll(http.MaxBytesReader(x.w, x.in.Body, most))
	}
	if errors.As(err, new(*http.MaxBytesError)) {
		return submission, new(
			httperr.New(
				http.StatusRequestEntityTooLarge,
				fmt.Sprintf("A queued request's body may have at most %d bytes.", most),
			),
		)
	}
	if err != nil {
		return submission, new(httperr.New(http.StatusBadRequest, "The request could not be read."))
	}
	s.method, s.host, s.path, s.query, s.header = x.in.Method, x.in.Host, x.path, x.withoutSecrets(
		x.in.URL.RawQuery,
	), x.storedHeader()
	s.header.Set(upstreamField, x.route.Upstream.Name)
	submission.Body = s.encode()
	caller, basis := x.caller()
	narrowest, isNarrower := x.narrowCaller(caller, basis)
	// Many callers may share an address.
	if basis != byAddress || isNarrower {
		submission.Caller = string(narrowest)
	}
	if keys != nil {
		submission.Once = x.once(key, &s, caller, basis)
	}
	return submission, nil
}

func (x *exchange) storedHeader() http.Header {
	stored := http.Header{}
	forwarded := x.in.Header
	if slices.ContainsFunc(
		x.route.Queue.Headers,
		func(name string) bool { return strings.HasPrefix(name, "X-Forwarded-") },
	) {
		out := x.in.Clone(x.in.Context())
		x.rewrite(&httputil.ProxyRequest{In: x.in, Out: out})
		forwarded = out.Header
	}
	for _, name := range x.route.Queue.Headers {
		if values := forwarded[name]; values != nil {
			stored[name] = values
		}
	}
	for _, name := range x.methodOverrideHeaders() {
		stored[name] = x.in.Header[name]
	}
	for pair := range slices.Chunk(x.vouched, 2) {
		stored.Set(attributeHeader+strings.ReplaceAll(pair[0], "_", "-"), escape(pair[1], "%"))
	}
	return stored
}

// methodOverrideHeaders returns, in order, the names of the request's headers that name another method.
// They are always stored, since without them the upstream would carry out another operation.
func (x *exchange) methodOverrideHeaders() (names []string) {
	for name := range x.in.Header {
		if httpattrs.IsOverrideHeader(name) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// withoutSecrets drops the parameters that the policy reads a secret from.
func (x *exchange) withoutSecrets(query string) string {
	if query == "" {
		return ""
	}
	p, _ := x.Policy.Engine.Policy()
	return withoutParameters(query, func(name string) bool {
		return slices.ContainsFunc(x.extractor.Sources(), func(s policy.Source) bool {
			return (s.Place == policy.Query || s.Place == policy.Form) && s.Field == name && p.IsSecret(s.Name)
		})
	})
}
