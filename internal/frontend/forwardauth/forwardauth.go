// Package forwardauth answers the subrequests with which nginx, Traefik and Caddy
// ask whether to pass a request on.
package forwardauth

import (
	"cmp"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/httpattrs"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/reload"
)

// The routes. The mode is in the path, since Caddy passes on the end user's query.
const (
	Path = "/v1/auth"
	// NginxPath denies with 403 and puts the real status in Weir-Status, since
	// auth_request would turn a 429 into a 500.
	NginxPath = "/v1/auth/nginx"
)

// bodyTime is how long a proxy has to send the end user's body, which it has already read.
const bodyTime = 10 * time.Second

// Handler serves both routes, to callers that are already let in.
type Handler struct {
	Policy  *reload.Policy
	Dialect wire.Dialect
	Events  *event.Sink

	warnedOfProxy, warnedOfBody sync.Once
}

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	e := h.Policy.Engine
	call := e.NewCall()
	defer e.Recycle(call)
	if err := h.decide(w, r, call); err != nil {
		refuse(w, r, httperr.New(httpattrs.StatusOf(err)))
		return
	}
	d := &call.Decision
	h.Dialect.SetHeaders(w.Header(), d)
	if !d.Allowed {
		refuse(w, r, wire.Denial(d.Reason, wire.Violated(d)))
	} else if d.Delay > 0 && sleep.For(r.Context(), d.Delay) != nil {
		refuse(w, r, wire.Denial(engine.Overloaded, nil))
	}
}

func (h *Handler) decide(w http.ResponseWriter, r *http.Request, call *engine.Call) (err error) {
	x := h.Policy.Extractor()
	if p, _ := h.Policy.Engine.Policy(); r.Header.Get("X-Forwarded-Uri") == "" && p.Reads("path") {
		return httperr.New(http.StatusBadRequest, "the proxy sent no X-Forwarded-Uri, and the policy needs the path")
	}
	if r.Header["X-Forwarded-For"] != nil && !x.Trusts(policy.ParseAddress(r.RemoteAddr)) {
		h.warnedOfProxy.Do(func() {
			h.Events.Emit(
				slog.LevelWarn,
				event.UntrustedProxy,
				slog.String("peer", r.RemoteAddr),
				slog.String(
					"warning",
					"its X-Forwarded-For is ignored, so all its clients have one ip; add it to trusted_proxies",
				),
			)
		})
	}
	call.Ticket = engine.TicketNever
	call.LoosePath = true
	if r.ContentLength != 0 && x.ReadsBody() {
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(bodyTime)) // both protocols have one
	}
	call.Attributes, err = x.Append(call.Attributes, original(r))
	if err != nil {
		return err
	}
	err = h.Policy.Engine.Decide(r.Context(), call)
	if err != nil && errors.As(err, new(httperr.Problem)) &&
		slices.Contains(call.Attributes, policy.BodyNotSent.Value()) {
		h.warnedOfBody.Do(func() {
			h.Events.Emit(
				slog.LevelWarn,
				event.BodyNotSent,
				slog.String("peer", r.RemoteAddr),
				slog.String(
					"warning",
					"a limit needs a field of the body, and this proxy sends none, so such requests are refused; have it send the body, or use the gateway or the middleware",
				),
			)
		})
	}
	return err
}

// original is the end user's request, as the proxy describes it. The last of each
// header counts, since a proxy that appends puts its own there.
func original(r *http.Request) *http.Request {
	last := func(name string) string {
		if values := r.Header[name]; values != nil {
			return values[len(values)-1]
		}
		return ""
	}
	target := cmp.Or(last("X-Forwarded-Uri"), "/")
	_, query, _ := strings.Cut(target, "?")
	user := &http.Request{
		Method: cmp.Or(last("X-Forwarded-Method"), r.Method), Host: cmp.Or(last("X-Forwarded-Host"), r.Host),
		RequestURI: target, URL: &url.URL{RawQuery: query}, Header: r.Header, RemoteAddr: r.RemoteAddr,
	}
	switch {
	case r.ContentLength != 0:
		user.Body = r.Body
		user.ContentLength = r.ContentLength
	case !isBodiless(user.Method):
		// Most proxies send no body, nor say whether there was one.
		user.ContentLength = -1
	}
	return user
}

// isBodiless reports whether a body has no meaning under the method.
func isBodiless(method string) bool {
	return method == http.MethodGet || method == http.MethodHead || method == http.MethodOptions ||
		method == http.MethodTrace
}

func refuse(w http.ResponseWriter, r *http.Request, problem httperr.Problem) {
	if r.URL.Path != NginxPath {
		problem.Send(w)
		return
	}
	// nginx drops the body, so it gets that as a header too.
	body, _ := json.Marshal(problem)
	w.Header().Set("Weir-Status", strconv.Itoa(problem.Status))
	w.Header().Set("Weir-Problem", string(body))
	problem.SendAs(w, http.StatusForbidden)
}
