package server

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/weirhq/weir/internal/front/forwardauth"
	"github.com/weirhq/weir/internal/front/httpapi"
	"github.com/weirhq/weir/internal/nodefile"
	"github.com/weirhq/weir/internal/region"
	"github.com/weirhq/weir/internal/wire"
)

func (n *node) api(guard httpapi.Guard) httpapi.Options {
	return httpapi.Options{Engine: n.policy.Engine, Guard: guard, Dialect: n.Dialect, Draining: n.draining.Load, EnvoyJSON: n.envoy.AnswerJSON}
}

func (n *node) prepareDecisions(l *listener, config *tls.Config) error {
	options := n.api(httpapi.Guard{Token: n.APIToken})
	options.ForwardAuth = &forwardauth.Handler{Policy: n.policy, Dialect: n.Dialect, Events: n.events}
	n.serveHTTP(l, config, httpapi.New(options))
	return nil
}

func (n *node) prepareAdmin(l *listener, config *tls.Config) error {
	token, err := n.adminToken(l.url())
	if err != nil {
		return fmt.Errorf("use the data dir: %w", err)
	}
	mux := http.NewServeMux()
	api := httpapi.New(n.api(httpapi.Guard{Token: token, Bearer: true}))
	mux.Handle("/", api)
	mux.HandleFunc("GET "+wire.StatusPath, api.ServeStatus)
	mux.Handle("GET /metrics", promhttp.HandlerFor(n.envoy.Metrics(), promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	n.serveHTTP(l, config, mux)
	return nil
}

// adminToken also leaves the token and the address in the data dir, if there is one.
func (n *node) adminToken(url string) (token string, err error) {
	dir := nodefile.Dir(n.Store.DataDir)
	if token = n.AdminToken; dir == "" {
		return cmp.Or(token, rand.Text()), nil
	}
	if token == "" {
		var created bool
		if token, created, err = dir.EnsureToken(); err != nil {
			return "", err
		}
		if created {
			n.Logger.Info("admin_token_written", "file", dir.TokenPath())
			n.OnNewAdminToken(token)
		}
	}
	return token, dir.SetAddress(url)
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
	server := &http.Server{
		Handler:           n.withRegion(handler),
		TLSConfig:         config,
		ReadHeaderTimeout: 5 * time.Second,
		ReadTimeout:       30 * time.Second,
		WriteTimeout:      wire.MaxWait + time.Minute,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    64 << 10,
		ErrorLog:          slog.NewLogLogger(n.Logger.Handler(), slog.LevelWarn),
	}
	l.serve = func() error {
		if config != nil {
			return server.ServeTLS(l.socket, "", "")
		}
		return server.Serve(l.socket)
	}
	l.stop = func(ctx context.Context) error { return errors.Join(server.Shutdown(ctx), server.Close()) }
}
