package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/fallback"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/gateway/httpcache"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/llm"
)

const (
	modelHeader = "Weir-Model"
	// maxFailure is the most of a provider's error that is kept while a standby is tried.
	maxFailure = 64 << 10
)

// modelCall is a request to a model, through all of its tries.
type modelCall struct {
	*exchange
	request *llm.Request
	// caller has the attributes that every try shares.
	caller []string
	// quota has the headers of the last decision that admitted a try.
	quota http.Header
	// held is what the try in hand has reserved, or nil.
	held *reservation
	// denial is that of the first try, and nil if the limits admitted it.
	denial *denial
	// failedAt is where the failure that is kept came from.
	failedAt source
	// deadline is zero until the first try, and without a route's timeout.
	deadline time.Time
	// patience is how long the provider is still read after the client has left, as a time.Duration.
	patience atomic.Int64
	// prompt counts the body's bytes for as long as they are in memory.
	prompt intake
	// history is the size of the response that the call continues, where the gateway knows it.
	history int64
}

type denial struct {
	httperr.Problem
	header http.Header
}

// try is a model, and where it runs.
type try struct {
	model    string
	upstream *upstream
}

func (x *exchange) callModel() {
	m := &modelCall{exchange: x, prompt: intake{all: &x.arriving}}
	defer m.prompt.release()
	if err := m.read(); err != nil {
		m.refuseIfAdmitted(refusalOf(err))
		return
	}
	life, end := context.WithCancel(x.life)
	defer end()
	defer context.AfterFunc(x.in.Context(), func() {
		m.awaitUsage(life)
		end()
	})()
	// After a panic the estimate stands.
	defer func() { m.settleAsReserved(0) }()
	m.caller = slices.Clone(x.call.Attributes)
	if response := m.tryEach(life); response != nil { //nolint:bodyclose // relay does
		m.request.DropBody()
		m.prompt.release()
		m.relay(response)
	}
}

func (m *modelCall) tries() []try {
	all := []try{{m.request.Model, m.route.origin}}
	for _, s := range m.route.LLM.Standbys {
		to := m.table.upstream(s.Upstream)
		if next := (try{cmp.Or(llm.Deployment(to.basePath), s.Model, m.request.Model), to}); s.Takes(m.request.Model) &&
			!slices.Contains(all, next) {
			all = append(all, next)
		}
	}
	return all
}

// tryEach gives a provider's answer, or nil if the client has had the gateway's own.
func (m *modelCall) tryEach(life context.Context) *http.Response {
	tries := m.tries()
	undone := try{}
	for i, t := range tries {
		switch err, d := m.reserve(t, i == 0), &m.call.Decision; {
		case m.in.Context().Err() != nil:
			m.refund(0)
			panic(http.ErrAbortHandler)
		case err == nil && d.Allowed:
		case i > 0:
			continue
		case err != nil:
			m.refuseIfAdmitted(refusalOf(err))
			return nil
		case !m.route.FallsBackOnLimit || d.Reason != engine.LimitExceeded:
			m.denyCall()
			return nil
		default:
			m.denial = &denial{denialWith(d, m.isOnlyHeld), m.headersOf(d)}
			m.cause = errLimited
			continue
		}
		m.source = fromOrigin
		if i > 0 {
			m.source = source(fallback.Backup)
		}
		response, err := m.ask(life, t, i == 0, tries[i+1:])
		if err == nil {
			return response
		}
		m.cause = cmp.Or(m.cause, err)
		m.afterFailure(err, i == len(tries)-1)
		if i == len(tries)-1 {
			return m.lastRung()
		}
		undone = t
	}
	if undone.upstream != nil {
		m.countRequest(undone)
	}
	return m.lastRung()
}

// ask takes a 429 for a failure too.
func (m *modelCall) ask(life context.Context, t try, isFirst bool, later []try) (*http.Response, error) {
	if isFirst && m.route.ladder.Forced() {
		return nil, fallback.ErrForced
	}
	if err := sleep.For(m.in.Context(), m.call.Decision.Delay); err != nil {
		return nil, err
	}
	c := call{path: m.path, priority: m.priority, labels: m.labels(), by: m.timeFor(t, len(later) == 0)}
	if name := llm.Deployment(c.path); name != "" {
		c.path = strings.Replace(c.path, "/deployments/"+name, "/deployments/"+escape(t.model, "%?#/"), 1)
	}
	c.isSpared = slices.ContainsFunc(later, func(next try) bool { return next.upstream == t.upstream })
	m.setPatience(nil)
	response, err := m.sendTry(life, t, c)
	for retries := 0; err == nil && retries < maxCapRetries && m.mendCap(response); retries++ {
		_ = response.Body.Close() // the client never sees it
		response, err = m.sendTry(life, t, c)
	}
	if err != nil {
		return nil, err
	}
	if !isFailure(response.StatusCode) && response.StatusCode != http.StatusTooManyRequests {
		return response, nil
	}
	defer response.Body.Close()
	if body, err := io.ReadAll(
		io.LimitReader(response.Body, maxFailure+1),
	); err == nil && len(body) <= maxFailure &&
		m.failure == nil {
		m.failure = httpcache.Whole(response.StatusCode, response.Header, body)
		m.failedAt = m.source
	}
	return nil, sentError{statusError(response.StatusCode)}
}

// sendTry gives the call its request, and makes it.
func (m *modelCall) sendTry(life context.Context, t try, c call) (*http.Response, error) {
	parts := m.request.Body(t.model, m.held.cap)
	c.request = m.outbound(t.upstream)
	for _, part := range parts {
		c.request.ContentLength += int64(len(part))
	}
	// A response keeps its request, so the parts are let go once they are sent.
	var unsent atomic.Pointer[[][]byte]
	unsent.Store(&parts)
	defer unsent.Store(new([][]byte))
	c.request.GetBody = func() (io.ReadCloser, error) {
		return io.NopCloser(new(net.Buffers(slices.Clone(*unsent.Load())))), nil
	}
	response, err := t.upstream.do(m.in.Context(), life, &c)
	if err != nil {
		return nil, err
	}
	m.hideAccount(response, t.upstream)
	return response, nil
}

func (m *modelCall) timeFor(t try, isLast bool) time.Time {
	now := time.Now()
	most := t.upstream.Timeout + t.upstream.MaxWait
	if !m.route.LLM.HasDeadline {
		return now.Add(most)
	}
	if m.deadline.IsZero() {
		m.deadline = now.Add(m.route.Timeout)
	}
	left := m.deadline.Sub(now)
	if !isLast {
		left = left * 2 / 3
	}
	return now.Add(min(most, left))
}

// afterFailure charges for what the provider may have done, unless a standby takes the call's place.
func (m *modelCall) afterFailure(err error, isLast bool) {
	wasSent := errors.As(err, new(sentError))
	status, wasAnswered := errors.AsType[statusError](err)
	switch isGone := m.in.Context().Err() != nil; {
	case isGone && wasSent && !wasAnswered && !m.request.Stream:
		m.settleAsReserved(0)
	case isGone && wasSent && !wasAnswered:
		m.settleAbandoned(m.route.tokenizer.NewMeter(), 0)
	case wasSent && !wasAnswered && isLast && errors.Is(err, errTimeout):
		m.settle(
			chargeOf(llm.Bill{Usage: llm.Usage{Input: m.input()}, Asked: m.request.Tier}),
			false,
			http.StatusServiceUnavailable,
		)
	case isGone || isLast:
		m.refund(cmp.Or(int(status), http.StatusServiceUnavailable))
	default:
		m.undo()
	}
	if m.in.Context().Err() != nil {
		panic(http.ErrAbortHandler)
	}
}

func (m *modelCall) lastRung() *http.Response {
	switch s := m.route.Static; {
	case s != nil && s.ForWrites:
		m.source = source(fallback.Static)
		return httpcache.Whole(s.Status, http.Header{"Content-Type": {s.ContentType}}, []byte(s.Body))
	case m.denial != nil:
		maps.Copy(m.w.Header(), m.denial.header)
		m.sendRefusal(m.denial.Problem)
	case m.failure != nil && (!m.route.HidesErrors || m.failure.StatusCode == http.StatusTooManyRequests):
		m.source = m.failedAt
		if m.source == fromOrigin {
			m.cause = nil
		}
		return m.failure
	default:
		m.source = fromNowhere
		maps.Copy(m.w.Header(), m.quota)
		m.labelSource(m.w.Header())
		message := cmp.Or(
			m.route.Message,
			fmt.Sprintf("The model could not answer (%s). Try again shortly.", causeOf(m.cause)),
		)
		m.sendRefusal(
			httperr.Problem{
				Status:     http.StatusServiceUnavailable,
				Code:       causeOf(m.cause),
				Detail:     message,
				RetryAfter: m.retryAfter(),
			},
		)
	}
	return nil
}
