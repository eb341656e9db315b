package gateway

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/adaptive"
)

// slowUpload is when a request that is still arriving gives up its place in the adaptive limit.
const slowUpload = 250 * time.Millisecond

// watchdog ends a call whose upstream is silent for too long. Time spent waiting
// for the client is not the upstream's, and does not count.
type watchdog struct {
	ctx     context.Context
	cancel  context.CancelCauseFunc
	timer   *time.Timer
	timeout time.Duration

	mu sync.Mutex
	// since is when the upstream was last given something.
	since                time.Time
	hasAnswer, uploading bool
	permit               adaptive.Permit
	slow                 *time.Timer
}

func newWatchdog(ctx context.Context, timeout time.Duration, by time.Time, permit adaptive.Permit) *watchdog {
	w := &watchdog{since: time.Now(), permit: permit}
	w.ctx, w.cancel = context.WithCancelCause(ctx)
	w.timeout = timeout
	w.timer = time.AfterFunc(min(timeout, by.Sub(w.since)), func() { w.cancel(errTimeout) })
	return w
}

func (w *watchdog) waited() time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	return time.Since(w.since)
}

// endPermit does so only once.
func (w *watchdog) endPermit(outcome adaptive.Outcome, took time.Duration) (inFlood bool) {
	w.mu.Lock()
	permit := w.permit
	if w.permit = (adaptive.Permit{}); w.slow != nil {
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
	if !u.hasAnswer {
		u.timer.Stop()
	}
	u.mu.Unlock()
	n, err := u.body.Read(b)
	u.mu.Lock()
	defer u.mu.Unlock()
	if !u.hasAnswer {
		u.since = time.Now()
		if u.timer.Reset(u.timeout); errors.Is(err, io.EOF) {
			u.uploading = false
			u.slow.Stop()
		} else if err != nil {
			u.cancel(clientError{err})
		}
	}
	return n, err
}

// answered takes the end of a round trip, and gives the true cause of any error.
func (w *watchdog) answered(response *http.Response, err error, idleTimeout time.Duration) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.hasAnswer = true
	if w.timer.Stop(); err != nil || w.ctx.Err() != nil {
		if w.cancel(err); response != nil {
			_ = response.Body.Close() // the call has failed already
		}
		return context.Cause(w.ctx)
	}
	if response.StatusCode != http.StatusSwitchingProtocols {
		if response.ContentLength >= 0 {
			idleTimeout = w.timeout
		}
		response.Body = &download{w, response.Body, idleTimeout}
	}
	return nil
}

type download struct {
	watchdog *watchdog
	body     io.ReadCloser
	timeout  time.Duration
}

func (d *download) Read(b []byte) (int, error) {
	d.watchdog.timer.Reset(d.timeout)
	defer d.watchdog.timer.Stop()
	n, err := d.body.Read(b)
	if err != nil && !errors.Is(err, io.EOF) {
		d.watchdog.cancel(err) // or closing would pass for the cause
	}
	return n, err
}

func (d *download) Close() error {
	defer d.watchdog.cancel(context.Canceled)
	return d.body.Close()
}
