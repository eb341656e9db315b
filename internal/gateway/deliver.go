package gateway

import (
	"bytes"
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
	"github.com/weirhq/weir/internal/adaptive"
	"github.com/weirhq/weir/internal/jobs"
)

// longestDelivery is only a last resort, since the route's own times bound a call.
const longestDelivery = 24 * time.Hour

// deliver makes one attempt. Any answer ends the job, unless it says that the upstream could not take it now.
func (g *Gateway) deliver(ctx context.Context, to *target, job jobs.Job) (outcome jobs.Outcome) {
	stored, err := decodeRequest(job.Body)
	if err != nil {
		return jobs.Outcome{Err: err}
	}
	request := stored.request(job)
	x := &exchange{Gateway: g, table: to.table, route: to.route, in: request, path: stored.path}
	x.out = call{request: request, path: stored.path, by: time.Now().Add(to.route.OriginTime)}
	if request.Method == http.MethodPut {
		x.addIDs(ctx, x.path)
	}
	life, end := context.WithCancel(ctx)
	defer end()
	response, err := x.route.askOrigin(ctx, life, &x.out)
	if err != nil {
		x.inDoubt = errors.As(err, new(sentError))
		x.afterWrite(ctx, nil)
		return jobs.Outcome{Err: err, IsUntried: errors.Is(err, breaker.ErrOpen) || errors.Is(err, adaptive.ErrShed) || errors.Is(err, fallback.ErrForced)}
	}
	defer response.Body.Close()
	// A stream that never ends must not hold its permit for good.
	defer time.AfterFunc(x.route.Upstream.Timeout, end).Stop()
	outcome.Answer = keepAnswer(response, x.route.Queue.MaxAnswer)
	x.status = response.StatusCode
	if x.afterWrite(ctx, response); isFailure(x.status) || x.status == http.StatusRequestTimeout || x.status == http.StatusTooManyRequests {
		outcome.Err, outcome.RetryAfter = statusError(x.status), retryAfter(response.Header)
	}
	return outcome
}

func (s *storedRequest) request(job jobs.Job) *http.Request {
	r := &http.Request{Method: s.method, Host: s.host, URL: &url.URL{RawQuery: s.query}, Header: s.header, ContentLength: int64(len(s.body))}
	r.Header[keyHeader], r.Header["Weir-Attempt"] = []string{job.Key}, []string{strconv.Itoa(job.Attempt)}
	if r.Header["Weir-Accepted-At"] = []string{job.Accepted.Format("2006-01-02T15:04:05.000Z07:00")}; r.Header["User-Agent"] == nil {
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
