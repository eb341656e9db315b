package queueing

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/weirhq/weir/internal/api/gatewayapi"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/gateway/routing"
	"github.com/weirhq/weir/internal/queue/jobs"
)

const (
	// jobsPath starts a job's location, and is followed by a route's name and the job's id.
	jobsPath = "/_weir/jobs/"
	// maxPolls is the most polls in flight. The policy's limits do not apply to polls, or waiting
	// would use up a caller's quota.
	maxPolls = 1024
)

// JobPage is the JSON in which a caller sees its job. It leaves out the text of any error, which
// may name the upstream.
type JobPage struct {
	ID       string     `json:"id"`
	State    jobs.State `json:"state"`
	Attempts int        `json:"attempts"`
	Reason   string     `json:"reason,omitempty"`
	Ended    time.Time  `json:"ended_at,omitzero"`
	// Response is nil until a response of the upstream has been stored.
	Response *ResponsePage `json:"response,omitempty"`
}

// ResponsePage is the upstream's response within a JobPage. One of Body, BodyBase64 and Omitted is
// set.
type ResponsePage struct {
	Status  int               `json:"status"`
	Headers map[string]string `json:"headers"`
	// Body is a body that is valid UTF-8, and BodyBase64 any other.
	Body       *string `json:"body,omitempty"`
	BodyBase64 []byte  `json:"body_base64,omitempty"`
	// Omitted says why the body was not kept: too_large or cut_short.
	Omitted string `json:"body_omitted,omitempty"`
}

// Poller is the HTTP handler for the locations of jobs. It is safe for concurrent use.
type Poller struct {
	manager  *Manager
	inFlight atomic.Int32
}

// NewPoller returns a Poller for the jobs of all of a Manager's queues, including those of removed
// routes.
func NewPoller(m *Manager) *Poller { return &Poller{manager: m} }

// ServeHTTP responds with the JobPage of the job that the path names. It asks the broker, and does
// not wait for the job to end.
func (p *Poller) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set(pipeline.SourceHeader, string(routing.FromNowhere))
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		w.Header().Set("Allow", "GET, HEAD")
		httperr.New(http.StatusMethodNotAllowed, "A job can only be read.").Send(w)
		return
	}
	route, id, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, jobsPath), "/")
	status, err := p.status(r.Context(), route, id)
	switch {
	case err == nil:
		w.Header().Set(pipeline.SourceHeader, string(routing.FromQueue))
		sendJob(w, http.StatusOK, id, status)
	case errors.Is(err, jobs.ErrNotFound) || errors.Is(err, gatewayapi.ErrNoQueue):
		httperr.New(http.StatusNotFound, "There is no such job, or its answer is no longer kept.").Send(w)
	default:
		w.Header().Set("Retry-After", "2")
		httperr.New(http.StatusServiceUnavailable, "The job's state cannot be read now. Try again later.").Send(w)
	}
}

func (p *Poller) status(ctx context.Context, route, id string) (jobs.Status, error) {
	q, err := p.manager.find(ctx, route)
	if err != nil {
		return jobs.Status{}, err
	}
	inFlight := p.inFlight.Add(1)
	defer p.inFlight.Add(-1)
	if inFlight > maxPolls {
		return jobs.Status{}, jobs.ErrUnavailable
	}
	return q.Status(ctx, id)
}

// sendJob writes a whole response, with the given code and the job's JobPage.
func sendJob(w http.ResponseWriter, code int, id string, s jobs.Status) {
	page := JobPage{ID: id, State: s.State, Attempts: s.Attempts, Reason: s.Reason, Ended: s.Ended}
	if stored, err := decodeResponse(s.Answer); err == nil {
		page.Response = responsePageOf(stored)
	}
	header := w.Header()
	header["Content-Type"] = []string{"application/json"}
	header["Cache-Control"] = []string{"no-store"}
	if s.Ended.IsZero() {
		header["Retry-After"] = []string{"1"}
	}
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(page) // A caller that has gone needs no response.
}

func responsePageOf(stored storedResponse) *ResponsePage {
	page := &ResponsePage{Status: stored.status, Headers: map[string]string{}, Omitted: stored.omitted}
	for name := range stored.header {
		page.Headers[name] = stored.header.Get(name)
	}
	if !utf8.Valid(stored.body) {
		page.BodyBase64 = stored.body
	} else if stored.omitted == "" {
		page.Body = new(string(stored.body))
	}
	return page
}
