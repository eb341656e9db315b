package upstream

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/gateway/adaptive"
	"github.com/weirhq/weir/internal/gateway/config"
)

// SlowUpload is how long a request body may take to arrive before its call gives up its place in
// the adaptive limit.
const SlowUpload = 250 * time.Millisecond

// watchdog cancels a call whose upstream is silent for too long. Time spent waiting for the client
// does not count against the upstream.
type watchdog struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	timer  *time.Timer
	// timeout and idleTimeout are the upstream's settings.
	timeout, idleTimeout time.Duration
	// headerTimeout is timeout, shortened to fit the call's deadline.
	headerTimeout time.Duration

	mu sync.Mutex
	// since is when the upstream was last given a part of the request.
	since                  time.Time
	hasResponse, uploading bool
	// awaitsClient is true while a read of the request body is under way.
	awaitsClient bool
	// readTimeout bounds the read of the response body that is under way, and is 0 between reads.
	readTimeout time.Duration
	permit      adaptive.Permit
	// slowUpload gives up the permit after SlowUpload. It is nil for a call without an upload.
	slowUpload *time.Timer
}

func newWatchdog(ctx context.Context, settings *config.Upstream, deadline time.Time, permit adaptive.Permit) *watchdog {
	w := &watchdog{timeout: settings.Timeout, idleTimeout: settings.IdleTimeout, since: time.Now(), permit: permit}
	w.ctx, w.cancel = context.WithCancelCause(ctx)
	w.headerTimeout = min(w.timeout, deadline.Sub(w.since))
	w.timer = time.AfterFunc(w.headerTimeout, w.expire)
	return w
}

// expire cancels the call, with a ClientError if it is waiting for the client's request body, and
// otherwise with ErrTimeout.
func (w *watchdog) expire() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.awaitsClient && !w.hasResponse {
		w.cancel(ClientError{errClientSilent})
	} else {
		w.cancel(ErrTimeout)
	}
}

// waited returns the time since the upstream was last given a part of the request.
func (w *watchdog) waited() time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	return time.Since(w.since)
}

// upstreamTime returns how long the call has been waiting for the upstream's response. That is 0
// while the call waits for the client, and once the response has begun.
func (w *watchdog) upstreamTime() time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.awaitsClient || w.hasResponse {
		return 0
	}
	return time.Since(w.since)
}

// endPermit gives the call's permit back to the adaptive limit. Later calls do nothing. inFlood is
// true if the call was admitted without a limit and an overload has since set one, so that a
// timeout says nothing of the upstream's health.
func (w *watchdog) endPermit(outcome adaptive.Outcome, latency time.Duration) (inFlood bool) {
	w.mu.Lock()
	permit := w.permit
	w.permit = adaptive.Permit{}
	if w.slowUpload != nil {
		w.slowUpload.Stop()
	}
	w.mu.Unlock()
	return permit.End(outcome, latency)
}

// watchUpload wraps a request body that is still arriving from the client.
func (w *watchdog) watchUpload(body io.Reader) io.ReadCloser {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.uploading = true
	w.slowUpload = time.AfterFunc(SlowUpload, func() { w.endPermit(adaptive.Unmeasured, 0) })
	return io.NopCloser(watchedUpload{w, body})
}

func (w *watchdog) isUploading() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.uploading
}

// watchedUpload gives the client idleTimeout for each read, and restarts the upstream's time after
// it.
type watchedUpload struct {
	watchdog *watchdog
	body     io.Reader
}

func (u watchedUpload) Read(into []byte) (int, error) {
	w := u.watchdog
	w.mu.Lock()
	w.awaitsClient = true
	if !w.hasResponse {
		w.timer.Reset(w.idleTimeout)
	}
	w.mu.Unlock()

	n, err := u.body.Read(into)

	w.mu.Lock()
	defer w.mu.Unlock()
	w.awaitsClient = false
	if w.readTimeout > 0 {
		w.timer.Reset(w.readTimeout)
	} else if !w.hasResponse {
		w.since = time.Now()
		w.timer.Reset(w.headerTimeout)
		if errors.Is(err, io.EOF) {
			w.uploading = false
			w.slowUpload.Stop()
		} else if err != nil {
			w.cancel(ClientError{err})
		}
	}
	return n, err
}

// endRoundTrip must be given the results of the round trip. If the call has failed, it returns the
// first cause, such as ErrTimeout in place of a cancellation. Otherwise it puts a timeout on each
// read of the body.
func (w *watchdog) endRoundTrip(response *http.Response, err error) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.hasResponse = true
	w.timer.Stop()
	if err != nil || w.ctx.Err() != nil {
		w.cancel(err)
		if response != nil {
			_ = response.Body.Close() // The call has failed already.
		}
		return context.Cause(w.ctx)
	}
	if response.StatusCode != http.StatusSwitchingProtocols {
		silence := w.idleTimeout
		if response.ContentLength >= 0 {
			silence = w.timeout
		}
		response.Body = &watchedDownload{w, response.Body, silence}
	}
	return nil
}

// watchRead sets the timeout for a read of the response body. A timeout of 0 marks the read's end.
func (w *watchdog) watchRead(timeout time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.readTimeout = timeout
	if timeout > 0 {
		w.timer.Reset(timeout)
	} else {
		w.timer.Stop()
	}
}

// watchedDownload is a response body that cancels its call if one read takes longer than timeout.
type watchedDownload struct {
	watchdog *watchdog
	body     io.ReadCloser
	timeout  time.Duration
}

func (d *watchedDownload) Read(into []byte) (int, error) {
	d.watchdog.watchRead(d.timeout)
	defer d.watchdog.watchRead(0)
	n, err := d.body.Read(into)
	if err != nil && !errors.Is(err, io.EOF) {
		d.watchdog.cancel(err) // Otherwise Close would be recorded as the cause.
	}
	return n, err
}

func (d *watchedDownload) Close() error {
	// Over HTTP/2, Close would wait for a client that has yet to end its half of the stream.
	if d.watchdog.isUploading() {
		d.watchdog.cancel(context.Canceled)
	}
	defer d.watchdog.cancel(context.Canceled)
	return d.body.Close()
}
