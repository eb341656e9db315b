// Package server wires a node together, and runs it.
package server

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/agent/follow"
	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/buildinfo"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/journal"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/frontend/envoy"
	"github.com/weirhq/weir/internal/gateway"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/reload"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/open"
)

// Off is the address of a listener that is turned off.
const Off = "off"

const (
	// decisionGrace is how long calls to any listener but the gateway's get to end.
	decisionGrace = 10 * time.Second
	// By default the gateway's requests get gatewayGrace, or modelGrace if it has a route for
	// models, since that is how long their SDKs wait for a call.
	gatewayGrace, modelGrace = time.Minute, 10 * time.Minute
)

// Config is a node's settings.
type Config struct {
	Listen, AdminListen string
	// PolicyFile is empty if a control plane is the source of truth.
	PolicyFile string
	Control    Control
	// EnvoyConfig is a file or folder in the format of envoyproxy/ratelimit, or empty.
	EnvoyConfig string
	Envoy       envoy.Settings
	GRPC        GRPC
	Gateway     Gateway
	Queue       Queue
	// Store has an empty DataDir for a node that writes nothing.
	Store     open.Options
	Fleet     engine.Fleet
	Dialect   wire.Dialect
	Telemetry Telemetry

	APIToken, AdminToken string
	AllowAnonymous       bool
	TLS                  Certificates

	// DrainDelay is how long a node goes on serving after it says it is not ready.
	DrainDelay time.Duration
	// ShutdownGrace is how long the gateway's requests then get to end, if HasShutdownGrace.
	ShutdownGrace    time.Duration
	HasShutdownGrace bool
	Logger           *slog.Logger
	// OnNewAdminToken hears of a token made at a first start.
	OnNewAdminToken func(token string)
	// OnListening hears of each listener's URL, by its purpose, once all are bound. It may be nil.
	OnListening func(urls map[string]string)
}

type node struct {
	Config
	events   *event.Sink
	saves    *event.Saves
	observer observer
	policy   *reload.Policy
	// plane is nil unless the node holds one, and follower for a node with only Envoy files.
	plane    *control.Plane
	follower *follow.Follower
	// gateway is nil without a file for it.
	gateway *gateway.Gateway
	// routes is nil until the gateway's file has been held to a first policy.
	routes      atomic.Pointer[config.Config]
	queueStatus atomic.Pointer[[]gateway.QueueStatus]
	envoy       *envoy.Service
	envoyLoaded bool
	// tokenUnsaved says that the admin token is new, and not yet in the data dir.
	tokenUnsaved bool
	// listeners is nil until they are bound.
	listeners listeners
	onDrain   func()
	draining  atomic.Bool
}

// Run serves until the context ends, and then shuts down gracefully.
//
// A start that fails changes nothing. So whatever can fail comes first, and only then is the
// database prepared, the policy file recorded, and the admin address and token written.
func Run(ctx context.Context, config Config) (err error) {
	n := &node{Config: config, onDrain: func() {}}
	n.Logger.Info("starting", "release", buildinfo.Name())
	in, err := n.readInputs()
	if err != nil {
		return err
	}
	unlock, err := n.dataDir().Lock()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, unlock()) }()
	if err := n.readTokens(); err != nil {
		return err
	}
	if err := n.checkListeners(); err != nil {
		return err
	}
	leave, err := n.joinControl()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, leave()) }()
	if err := n.checkTakeover(ctx); err != nil {
		return err
	}
	endObserving, err := n.startObserving()
	defer func() { err = errors.Join(err, endObserving()) }()
	if err != nil {
		return err
	}
	n.Store.OnSaveError = n.saves.Failure(event.SnapshotFailed)
	n.Store.SaveGate = new(journal.Gate)
	n.Store.OnWarning = n.events.Warning(event.StoreWarning)
	counters, err := open.Store(n.Store)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, counters.Close()) }()
	options := engine.Options{
		Store: counters, Policy: policy.Empty(), Events: n.events, Fleet: n.Fleet,
		DataDir: n.Store.DataDir, OnSaveError: n.Store.OnSaveError, SaveGate: n.Store.SaveGate,
	}
	if hasTelemetry {
		options.HotKeys = true
		options.Observer = &n.observer
	}
	n.policy, err = reload.Start(options)
	defer n.policy.Close()
	if err != nil {
		return err
	}
	return n.start(ctx, in, counters)
}

// start puts the inputs in force on a node that has its engine, and then serves.
func (n *node) start(ctx context.Context, in inputs, counters store.Store) error {
	if in.policy != nil {
		if err := n.policy.Accepts(in.policy.Policy); err != nil {
			return n.invalidPolicy(err)
		}
	}
	var tasks []func(context.Context)
	n.envoy = envoy.New(
		envoy.Options{
			Settings:  n.Envoy,
			Engine:    n.policy.Engine,
			UsePolicy: n.HasPolicy(),
			Dialect:   n.Dialect,
			OnDecided: n.observer.decidedByFiles,
		},
	)
	if n.EnvoyConfig != "" {
		if err := n.setEnvoyFiles(in.envoyFiles); err != nil {
			return err
		}
		tasks = append(tasks, func(ctx context.Context) { n.followEnvoyFiles(ctx, in.envoyFiles) })
	}
	if in.routes != nil {
		if err := n.makeGateway(counters); err != nil {
			return err
		}
		defer n.gateway.Close()
		if err := n.gateway.ReadCalls(); err != nil {
			return err
		}
		// This comes before the first policy, which must keep the attributes that the gateway needs.
		if err := n.loadGateway(in.routes); err != nil {
			return err
		}
		follow := func(ctx context.Context) { n.gatewaySource().Follow(ctx, in.gatewayFiles, n.reloadGateway) }
		tasks = append(tasks, follow, n.watchQueues)
	}
	defer func() { n.listeners.close() }()
	if n.follower != nil {
		defer n.follower.Stop()
		more, err := n.firstPolicy(ctx, in.policy)
		if ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return err
		}
		tasks = append(tasks, more...)
	}
	if in.routes != nil {
		if err := n.announceGateway(in.routes); err != nil {
			return err
		}
	}
	if err := n.listen(); err != nil {
		return err
	}
	n.Store.SaveGate.Open()
	n.policy.Engine.BeginSaving()
	if n.gateway != nil {
		n.gateway.ResumeCalls(n.saves.Failure(event.SaveFailed))
	}
	if n.follower != nil {
		n.follower.Start()
	}
	return n.serve(ctx, tasks)
}

// serve runs the listeners, and beside them tasks that end with their context.
func (n *node) serve(ctx context.Context, tasks []func(context.Context)) (err error) {
	urls := map[string]string{}
	for _, l := range n.listeners {
		urls[l.purpose] = l.url()
	}
	tasks = append(tasks, n.saveAccess(urls["admin"]))
	var background sync.WaitGroup
	defer background.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	for _, task := range tasks {
		background.Go(func() { task(ctx) })
	}
	failed := make(chan error, len(n.listeners))
	for _, l := range n.listeners {
		n.Logger.Info("listening", "for", l.purpose, "url", l.url())
		background.Go(func() { failed <- l.serve() })
	}
	if n.OnListening != nil {
		n.OnListening(urls)
	}
	select {
	case <-ctx.Done():
	case err = <-failed:
	}
	n.shutDown()
	return err
}

func (n *node) shutDown() {
	n.Logger.Info("shutting_down")
	n.draining.Store(true)
	n.onDrain()
	time.Sleep(n.DrainDelay)
	n.policy.Engine.EndWaits()
	if n.plane != nil {
		n.plane.EndWaits()
	}
	var stopping sync.WaitGroup
	for _, l := range n.listeners {
		stopping.Go(func() {
			ctx, cancel := context.WithTimeout(context.Background(), n.graceOf(l))
			defer cancel()
			if err := l.stop(ctx); err != nil {
				n.Logger.Warn("calls_cut_off", "for", l.purpose, "error", err)
			}
		})
	}
	stopping.Wait()
}

func (n *node) graceOf(l *listener) time.Duration {
	hasModels := func(r *config.Route) bool { return r.LLM != nil }
	switch {
	case l.purpose != "gateway":
		return decisionGrace
	case n.HasShutdownGrace:
		return n.ShutdownGrace
	case slices.ContainsFunc(n.routes.Load().Routes, hasModels):
		return modelGrace
	}
	return gatewayGrace
}
