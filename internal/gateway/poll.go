package gateway

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/queue/jobs"
)

const (
	// jobsPath is followed by a route's name and a job's id. It is the gateway's own while a broker is open.
	jobsPath = "/_weir/jobs/"
	// maxPolls are answered at once. They meet no limit, or waiting would use up a caller's quota.
	maxPolls = 1024
)

// jobPage is what a caller sees of its job. It has no error's text, which may name the upstream.
type jobPage struct {
	ID       string      `json:"id"`
	State    jobs.State  `json:"state"`
	Attempts int         `json:"attempts"`
	Reason   string      `json:"reason,omitempty"`
	Ended    time.Time   `json:"ended_at,omitzero"`
	Response *answerPage `json:"response,omitempty"`
}

// answerPage has one of the last three.
type answerPage struct {
	Status     int               `json:"status"`
	Headers    map[string]string `json:"headers"`
	Body       *string           `json:"body,omitempty"`
	BodyBase64 []byte            `json:"body_base64,omitempty"`
	Omitted    string            `json:"body_omitted,omitempty"`
}

func sendJob(w http.ResponseWriter, code int, id string, s jobs.Status) {
	page := jobPage{ID: id, State: s.State, Attempts: s.Attempts, Reason: s.Reason, Ended: s.Ended}
	if answer, err := decodeAnswer(s.Answer); err == nil {
		page.Response = &answerPage{Status: answer.status, Headers: map[string]string{}, Omitted: answer.omitted}
		for name := range answer.header {
			page.Response.Headers[name] = answer.header.Get(name)
		}
		if !utf8.Valid(answer.body) {
			page.Response.BodyBase64 = answer.body
		} else if answer.omitted == "" {
			page.Response.Body = new(string(answer.body))
		}
	}
	header := w.Header()
	header["Content-Type"], header["Cache-Control"] = []string{"application/json"}, []string{"no-store"}
	if s.Ended.IsZero() {
		header["Retry-After"] = []string{"1"}
	}
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(page) // a caller that has gone needs no answer
}

func (g *Gateway) poll(w http.ResponseWriter, r *http.Request) {
	w.Header().Set(sourceHeader, string(fromNowhere))
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		w.Header().Set("Allow", "GET, HEAD")
		httperr.New(http.StatusMethodNotAllowed, "A job can only be read.").Send(w)
		return
	}
	name, id, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, jobsPath), "/")
	status, err := g.jobStatus(r.Context(), name, id)
	switch {
	case err == nil:
		w.Header().Set(sourceHeader, string(fromQueue))
		sendJob(w, http.StatusOK, id, status)
	case errors.Is(err, jobs.ErrNotFound) || errors.Is(err, ErrNoQueue):
		httperr.New(http.StatusNotFound, "There is no such job, or its answer is no longer kept.").Send(w)
	default:
		w.Header().Set("Retry-After", "2")
		httperr.New(http.StatusServiceUnavailable, "The job's state cannot be read now. Try again later.").Send(w)
	}
}

func (g *Gateway) jobStatus(ctx context.Context, route, id string) (jobs.Status, error) {
	q, err := g.findQueue(ctx, route)
	if err != nil {
		return jobs.Status{}, err
	}
	defer g.polls.Add(-1)
	if g.polls.Add(1) > maxPolls {
		return jobs.Status{}, jobs.ErrUnavailable
	}
	return q.Status(ctx, id)
}
