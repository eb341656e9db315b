package server

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/frontend/admin"
	"github.com/weirhq/weir/internal/frontend/console"
	"github.com/weirhq/weir/internal/frontend/forwardauth"
	"github.com/weirhq/weir/internal/frontend/httpapi"
	"github.com/weirhq/weir/internal/limit/region"
)

func (n *node) api(guard httpapi.Guard) httpapi.Options {
	return httpapi.Options{
		Engine:    n.policy.Engine,
		Guard:     guard,
		Dialect:   n.Dialect,
		Draining:  n.draining.Load,
		EnvoyJSON: n.envoy.AnswerJSON,
	}
}

func (n *node) prepareDecisions(l *listener, config *tls.Config) {
	options := n.api(httpapi.Guard{Token: n.APIToken})
	options.ForwardAuth = &forwardauth.Handler{Policy: n.policy, Dialect: n.Dialect, Events: n.events}
	handler := http.Handler(httpapi.New(options))
	if traces := n.observer.traces; traces != nil {
		handler = traces.Join(handler)
	}
	n.serveHTTP(l, config, handler)
}

func (n *node) prepareAdmin(l *listener, config *tls.Config) {
	mux := http.NewServeMux()
	deciders := httpapi.Guard{Token: n.AdminToken, Bearer: true}
	viewers := deciders.Admit
	api := &admin.API{
		Plane:   n.plane,
		Token:   n.AdminToken,
		Engine:  n.policy.Engine,
		Node:    n.nodeName(),
		Gateway: n.gateway,
		Logger:  n.Logger,
	}
	switch {
	case n.plane != nil:
		api.Await = n.follower.Await
		api.Flush = n.follower.Flush
		deciders.Roles, viewers = api.Guard(control.Editor), api.Guard(control.Viewer)
	case n.follower != nil:
		api.Absent = "this node follows a control plane, and holds none; pass --admin " + n.Control.Follow[0] + ", with a --token of that one's"
	default:
		api.Absent = "this node has only --envoy-config, and so no control plane"
	}
	api.Register(mux)
	mux.Handle("/", httpapi.New(n.api(deciders)))
	mux.HandleFunc("GET "+wire.StatusPath, func(w http.ResponseWriter, r *http.Request) {
		if viewers(w, r) {
			n.sendStatus(w)
		}
	})
	mux.Handle("GET /metrics", n.metricsHandler())
	console.Register(mux)
	// No cookie carries a token, so another site's call would fail in any case. This keeps it out of the audit log too.
	n.serveHTTP(l, config, http.NewCrossOriginProtection().Handler(mux))
}

func (n *node) sendStatus(w http.ResponseWriter) {
	status := fleet.NodeStatus{Status: n.policy.Engine.Status(), SaveError: n.saves.Problem()}
	if n.follower != nil {
		status.Policy = new(n.follower.Status())
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(status) // a caller that has gone needs no answer
}

// withRegion lets other regions call either listener.
func (n *node) withRegion(others http.Handler) http.Handler {
	regions := n.policy.Engine.RegionHandler()
	if regions == nil {
		return others
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == region.Path {
			regions.ServeHTTP(w, r)
		} else {
			others.ServeHTTP(w, r)
		}
	})
}

func (n *node) serveHTTP(l *listener, config *tls.Config, handler http.Handler) {
	l.use(&http.Server{
		Handler:           n.withRegion(handler),
		TLSConfig:         config,
		ReadHeaderTimeout: 5 * time.Second,
		ReadTimeout:       30 * time.Second,
		WriteTimeout:      wire.MaxWait + time.Minute,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    64 << 10,
		ErrorLog:          slog.NewLogLogger(n.Logger.Handler(), slog.LevelWarn),
	})
}

func (l *listener) use(server *http.Server) {
	l.serve = func() error {
		if server.TLSConfig != nil {
			return server.ServeTLS(l.socket, "", "")
		}
		return server.Serve(l.socket)
	}
	l.stop = func(ctx context.Context) error { return errors.Join(server.Shutdown(ctx), server.Close()) }
}
