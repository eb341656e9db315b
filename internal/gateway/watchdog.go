package gateway

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/gateway/adaptive"
)

// slowUpload is when a request that is still arriving gives up its place in the adaptive limit.
const slowUpload = 250 * time.Millisecond

// watchdog ends a call whose upstream is silent for too long. Time spent waiting
// for the client is not the upstream's, and does not count.
type watchdog struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	timer  *time.Timer
	// timeout and idleTimeout are the upstream's, and patience the first of those within the call's own time.
	timeout, idleTimeout, patience time.Duration

	mu sync.Mutex
	// since is when the upstream was last given something.
	since                time.Time
	hasAnswer, uploading bool
	// awaitsClient says that a read of the request is under way, and reading how long one of the answer may take.
	awaitsClient bool
	reading      time.Duration
	permit       adaptive.Permit
	slow         *time.Timer
}

func newWatchdog(
	ctx context.Context,
	timeout, idleTimeout time.Duration,
	by time.Time,
	permit adaptive.Permit,
) *watchdog {
	w := &watchdog{since: time.Now(), permit: permit}
	w.ctx, w.cancel = context.WithCancelCause(ctx)
	w.timeout, w.idleTimeout, w.patience = timeout, idleTimeout, min(timeout, by.Sub(w.since))
	w.timer = time.AfterFunc(w.patience, w.expire)
	return w
}

func (w *watchdog) expire() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.awaitsClient && !w.hasAnswer {
		w.cancel(clientError{errSilent})
	}
	w.cancel(errTimeout)
}

func (w *watchdog) waited() time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	return time.Since(w.since)
}

// upstreamsTime is how long the upstream has owed an answer, which is 0 while the client is awaited.
func (w *watchdog) upstreamsTime() time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.awaitsClient || w.hasAnswer {
		return 0
	}
	return time.Since(w.since)
}

// endPermit does so only once.
func (w *watchdog) endPermit(outcome adaptive.Outcome, took time.Duration) (inFlood bool) {
	w.mu.Lock()
	permit := w.permit
	w.permit = (adaptive.Permit{})
	if w.slow != nil {
		w.slow.Stop()
	}
	w.mu.Unlock()
	return permit.End(outcome, took)
}

func (w *watchdog) upload(body io.Reader) io.ReadCloser {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.uploading = true
	w.slow = time.AfterFunc(slowUpload, func() { w.endPermit(adaptive.Unmeasured, 0) })
	return io.NopCloser(upload{w, body})
}

func (w *watchdog) isUploading() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.uploading
}

type upload struct {
	*watchdog
	body io.Reader
}

func (u upload) Read(b []byte) (int, error) {
	u.mu.Lock()
	u.awaitsClient = true
	if !u.hasAnswer {
		u.timer.Reset(u.idleTimeout)
	}
	u.mu.Unlock()
	n, err := u.body.Read(b)
	u.mu.Lock()
	defer u.mu.Unlock()
	u.awaitsClient = false
	if u.reading > 0 {
		u.timer.Reset(u.reading)
	} else if !u.hasAnswer {
		u.since = time.Now()
		u.timer.Reset(u.patience)
		if errors.Is(err, io.EOF) {
			u.uploading = false
			u.slow.Stop()
		} else if err != nil {
			u.cancel(clientError{err})
		}
	}
	return n, err
}

// answered takes the end of a round trip, and gives the true cause of any error.
func (w *watchdog) answered(response *http.Response, err error) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.hasAnswer = true
	w.timer.Stop()
	if err != nil || w.ctx.Err() != nil {
		w.cancel(err)
		if response != nil {
			_ = response.Body.Close() // the call has failed already
		}
		return context.Cause(w.ctx)
	}
	if response.StatusCode != http.StatusSwitchingProtocols {
		silence := w.idleTimeout
		if response.ContentLength >= 0 {
			silence = w.timeout
		}
		response.Body = &download{w, response.Body, silence}
	}
	return nil
}

type download struct {
	watchdog *watchdog
	body     io.ReadCloser
	timeout  time.Duration
}

// watchRead takes zero at the read's end.
func (w *watchdog) watchRead(timeout time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.reading = timeout
	if timeout > 0 {
		w.timer.Reset(timeout)
	} else {
		w.timer.Stop()
	}
}

func (d *download) Read(b []byte) (int, error) {
	d.watchdog.watchRead(d.timeout)
	defer d.watchdog.watchRead(0)
	n, err := d.body.Read(b)
	if err != nil && !errors.Is(err, io.EOF) {
		d.watchdog.cancel(err) // or closing would pass for the cause
	}
	return n, err
}

func (d *download) Close() error {
	// HTTP/2 would wait for a client that has yet to end its half of the stream.
	if d.watchdog.isUploading() {
		d.watchdog.cancel(context.Canceled)
	}
	defer d.watchdog.cancel(context.Canceled)
	return d.body.Close()
}
