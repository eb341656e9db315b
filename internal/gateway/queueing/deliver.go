package queueing

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/fallback"
	"github.com/weirhq/weir/internal/gateway/adaptive"
	"github.com/weirhq/weir/internal/gateway/caching"
	"github.com/weirhq/weir/internal/gateway/upstream"
	"github.com/weirhq/weir/internal/queue/jobs"
)

const (
	// strandedWait is how soon a job that has no upstream is looked at again.
	strandedWait = 5 * time.Second
	// maxKeptHeaderSize is the longest value of a response header that is stored.
	maxKeptHeaderSize = 8 << 10
)

// keptHeaders are the headers of the upstream's response that are stored for the caller.
var keptHeaders = [...]string{
	"Content-Type", "Content-Encoding", "Content-Language", "Content-Location", "Etag", "Location",
}

var errNoUpstream = errors.New("the job's route is gone, and the file has no upstream that is known to be its own")

// deliver makes one attempt to send a job to its upstream. A response ends the job only if its
// status is final for the queue.
func (q *Queue) deliver(ctx context.Context, job jobs.Job) (outcome jobs.Outcome) {
	stored, err := decodeRequest(job.Body)
	if err != nil {
		return jobs.Outcome{Err: err}
	}
	to := q.target.Load()
	route := q.routeOf(to, &stored)
	q.isStranded.Store(route == nil)
	if route == nil {
		return jobs.Outcome{Err: errNoUpstream, IsUntried: true, RetryAfter: strandedWait}
	}
	settings := cmp.Or(route.Queue, to.settings)
	caches := to.table.caches
	request := stored.toRequest(job)
	call := upstream.Call{Request: request, Path: stored.path, Deadline: time.Now().Add(route.OriginTime)}
	write := caching.Write{Request: request, Path: stored.path, Origin: route.Origin}
	caches.BeforeWrite(ctx, request.Method, stored.path)
	life, end := context.WithCancel(ctx)
	defer end()
	response, err := route.CallOrigin(ctx, life, &call)
	if err != nil {
		write.InDoubt = upstream.WasSent(err)
		caches.AfterWrite(ctx, write)
		wasHeldBack := errors.Is(err, breaker.ErrOpen) || errors.Is(err, adaptive.ErrShed) ||
			errors.Is(err, fallback.ErrForced)
		return jobs.Outcome{Err: err, IsUntried: wasHeldBack}
	}
	defer response.Body.Close()
	// A body that never ends must not hold the job's permit for good.
	bodyTimer := time.AfterFunc(route.Upstream.Timeout, end)
	defer bodyTimer.Stop()
	outcome.Answer = encodeResponse(response, settings.MaxAnswer)
	write.Response = response
	write.Status = response.StatusCode
	caches.AfterWrite(ctx, write)
	if !settings.IsFinal(response.StatusCode) {
		outcome.Err = upstream.StatusError(response.StatusCode)
		outcome.RetryAfter = retryAfter(response.Header)
		outcome.IsOutage = response.StatusCode == http.StatusServiceUnavailable
	}
	return outcome
}

// toRequest returns the request for one attempt at a job. It takes over and changes s.header.
func (s *storedRequest) toRequest(job jobs.Job) *http.Request {
	r := &http.Request{
		Method:        s.method,
		Host:          s.host,
		URL:           &url.URL{RawQuery: s.query},
		Header:        s.header,
		ContentLength: int64(len(s.body)),
	}
	r.Header.Del(acceptedForHeader)
	r.Header[KeyHeader] = []string{job.Key}
	r.Header["Weir-Attempt"] = []string{strconv.Itoa(job.Attempt)}
	r.Header["Weir-Accepted-At"] = []string{job.Accepted.Format("2006-01-02T15:04:05.000Z07:00")}
	if r.Header["User-Agent"] == nil {
		r.Header["User-Agent"] = []string{"weir"}
	}
	if len(s.body) > 0 {
		r.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(s.body)), nil }
	}
	return r
}

// encodeResponse reads a response, and returns it as an encoded storedResponse. It omits a body
// that is larger than maxBody or is cut short.
func encodeResponse(response *http.Response, maxBody int64) []byte {
	stored := storedResponse{status: response.StatusCode, header: http.Header{}}
	for _, name := range keptHeaders {
		if value := response.Header.Get(name); value != "" && len(value) <= maxKeptHeaderSize {
			stored.header[name] = []string{value}
		}
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, maxBody+1))
	switch {
	case int64(len(body)) > maxBody:
		stored.omitted = "too_large"
	case err != nil:
		stored.omitted = "cut_short"
	default:
		stored.body = body
	}
	return stored.encode()
}

// retryAfter returns the wait that a Retry-After header asks for, or 0 if there is no valid one. A
// date is measured from the response's Date header if it has one, since clocks may differ.
func retryAfter(header http.Header) time.Duration {
	text := header.Get("Retry-After")
	if seconds, err := strconv.ParseFloat(text, 64); err == nil && seconds > 0 {
		return time.Duration(min(seconds, math.MaxInt32) * float64(time.Second))
	}
	at, err := http.ParseTime(text)
	if err != nil {
		return 0
	}
	if now, err := http.ParseTime(header.Get("Date")); err == nil {
		return at.Sub(now)
	}
	return time.Until(at)
}
