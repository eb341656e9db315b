// Package server wires a node together, and runs it.
package server

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/engine"
	"github.com/weirhq/weir/internal/event"
	"github.com/weirhq/weir/internal/store/open"
	"github.com/weirhq/weir/internal/wire"
)

// Off is the address of a listener that is turned off.
const Off = "off"

// shutdownGrace is how long calls in progress get to end.
const shutdownGrace = 10 * time.Second

// Config is a node's settings.
type Config struct {
	Listen, AdminListen string
	// PolicyFile is empty for the starter policy.
	PolicyFile string
	Store      open.Options
	Dialect    wire.Dialect

	APIToken, AdminToken         string
	AllowAnonymous               bool
	TLSCert, TLSKey, TLSClientCA string

	// DrainDelay is how long a node goes on serving after it says it is not ready.
	DrainDelay time.Duration
	Logger     *slog.Logger
	// OnNewAdminToken hears of a token made at a first start.
	OnNewAdminToken func(token string)
}

type node struct {
	Config
	events   *event.Sink
	engine   *engine.Engine
	draining atomic.Bool
}

// Run serves until the context ends, and then shuts down gracefully.
func Run(ctx context.Context, config Config) (err error) {
	n := &node{Config: config, events: event.NewSink(event.Log(config.Logger))}
	defer n.events.Close()
	first, source, err := n.readPolicy()
	if err != nil {
		return err
	}
	n.Store.OnSaveError = func(err error) { n.events.Emit(slog.LevelError, event.SnapshotFailed, slog.Any("error", err)) }
	counters, err := open.Store(n.Store)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, counters.Close()) }()
	listeners, err := n.listen()
	defer listeners.close()
	if err != nil {
		return err
	}
	n.engine = engine.New(n.observed(engine.Options{Store: counters, Policy: first, Events: n.events}))
	n.announcePolicy()

	var background sync.WaitGroup
	defer background.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	if n.PolicyFile != "" {
		background.Go(func() { n.followPolicy(ctx, source) })
	}
	failed := make(chan error, len(listeners))
	for _, l := range listeners {
		n.Logger.Info("listening", "for", l.purpose, "url", l.url())
		l.server.Handler = n.handler(l)
		background.Go(func() { failed <- l.serve() })
	}
	select {
	case <-ctx.Done():
	case err = <-failed:
	}
	n.shutDown(listeners)
	return err
}

func (n *node) shutDown(listeners listeners) {
	n.Logger.Info("shutting_down")
	n.draining.Store(true)
	time.Sleep(n.DrainDelay)
	n.engine.EndWaits()
	ctx, cancel := context.WithTimeout(context.Background(), shutdownGrace)
	defer cancel()
	var stopping sync.WaitGroup
	for _, l := range listeners {
		stopping.Go(func() {
			if err := l.server.Shutdown(ctx); err != nil {
				n.Logger.Warn("calls_cut_off", "for", l.purpose, "error", errors.Join(err, l.server.Close()))
			}
		})
	}
	stopping.Wait()
}
