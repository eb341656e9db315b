package gateway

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
	"github.com/weirhq/weir/internal/queue/jobs"
)

const (
	// longestDelivery is only a last resort, since the route's own times bound a call.
	longestDelivery = 24 * time.Hour
	// strandedWait is how soon a job that has no upstream is looked at again.
	strandedWait = 5 * time.Second
)

// deliver makes one attempt. An answer ends the job only if its status is final for the queue.
func (g *Gateway) deliver(ctx context.Context, q *queued, job jobs.Job) (outcome jobs.Outcome) {
	stored, err := decodeRequest(job.Body)
	if err != nil {
		return jobs.Outcome{Err: err}
	}
	to := q.target.Load()
	r := g.routeOf(q, to, &stored)
	q.isStranded.Store(r == nil)
	if r == nil {
		return jobs.Outcome{Err: errNoUpstream, IsUntried: true, RetryAfter: strandedWait}
	}
	settings := cmp.Or(r.Queue, to.queue)
	request := stored.request(job)
	x := &exchange{Gateway: g, table: to.table, route: r, in: request, path: stored.path}
	x.out = call{request: request, path: stored.path, by: time.Now().Add(r.OriginTime)}
	if request.Method == http.MethodPut {
		x.addIDs(ctx, x.path)
	}
	life, end := context.WithCancel(ctx)
	defer end()
	response, err := x.route.askOrigin(ctx, life, &x.out)
	if err != nil {
		x.inDoubt = errors.As(err, new(sentError))
		x.afterWrite(ctx, nil)
		return jobs.Outcome{
			Err: err,
			IsUntried: errors.Is(err, breaker.ErrOpen) || errors.Is(err, adaptive.ErrShed) ||
				errors.Is(err, fallback.ErrForced),
		}
	}
	defer response.Body.Close()
	// A stream that never ends must not hold its permit for good.
	defer time.AfterFunc(x.route.Upstream.Timeout, end).Stop()
	outcome.Answer = keepAnswer(response, settings.MaxAnswer)
	x.status = response.StatusCode
	x.afterWrite(ctx, response)
	if !settings.IsFinal(response.StatusCode) {
		outcome.Err, outcome.RetryAfter = statusError(response.StatusCode), retryAfter(response.Header)
		outcome.IsOutage = response.StatusCode == http.StatusServiceUnavailable
	}
	return outcome
}

func (s *storedRequest) request(job jobs.Job) *http.Request {
	r := &http.Request{
		Method:        s.method,
		Host:          s.host,
		URL:           &url.URL{RawQuery: s.query},
		Header:        s.header,
		ContentLength: int64(len(s.body)),
	}
	r.Header.Del(upstreamField)
	r.Header[keyHeader], r.Header["Weir-Attempt"] = []string{job.Key}, []string{strconv.Itoa(job.Attempt)}
	r.Header["Weir-Accepted-At"] = []string{job.Accepted.Format("2006-01-02T15:04:05.000Z07:00")}
	if r.Header["User-Agent"] == nil {
		r.Header["User-Agent"] = []string{"weir"}
	}
	if len(s.body) > 0 {
		r.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(s.body)), nil }
	}
	return r
}

func keepAnswer(response *http.Response, most int64) []byte {
	answer := storedAnswer{status: response.StatusCode, header: http.Header{}}
	for _, name := range []string{"Content-Type", "Content-Encoding", "Content-Language", "Content-Location", "Etag", "Location"} {
		if value := response.Header.Get(name); value != "" && len(value) <= 8<<10 {
			answer.header[name] = []string{value}
		}
	}
	switch body, err := io.ReadAll(io.LimitReader(response.Body, most+1)); {
	case int64(len(body)) > most:
		answer.omitted = "too_large"
	case err != nil:
		answer.omitted = "cut_short"
	default:
		answer.body = body
	}
	return answer.encode()
}

// retryAfter reads a date by the upstream's own clock, where it gives that.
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
