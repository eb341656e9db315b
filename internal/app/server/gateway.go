package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/filewatch"
	"github.com/weirhq/weir/internal/base/redisconn"
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/cache/redistier"
	"github.com/weirhq/weir/internal/gateway"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/limit/store"
)

// Gateway has no File on a node without one.
type Gateway struct {
	File, Listen string
	TLS          Certificates
	// CacheStore is memory or a Redis URL, and empty for the counters' store.
	CacheStore string
}

// makeGateway makes one that has no routes yet.
func (n *node) makeGateway(counters store.Store) error {
	options := gateway.Options{
		Policy:  n.policy,
		Dialect: n.Dialect,
		Events:  n.events,
		Logger:  n.Logger,
		DataDir: n.Store.DataDir,
		Queues:  n.queues(counters),
	}
	if address := cmp.Or(n.Gateway.CacheStore, n.Store.Address); redisconn.IsURL(address) {
		options.Redis = redistier.Options{
			URL:       address,
			Namespace: n.Store.Namespace,
			Timeout:   max(n.Store.Timeout, redistier.DefaultTimeout),
		}
		options.Redis.Dedicated = address != n.Store.Address
		if redisconn.IsURL(n.Store.Address) {
			options.Redis.CountersURL = n.Store.Address
		}
	} else if address != "memory" {
		return errors.New("--cache-store must be memory, or a URL of Redis as --store takes")
	}
	if hasTelemetry {
		options.Watchers = n.gatewayWatchers()
	}
	n.gateway = gateway.New(options)
	return nil
}

func (n *node) gatewaySource() filewatch.Source {
	return filewatch.One(n.Gateway.File, yamlfile.ReadFile)
}

func (n *node) parseGateway(files []filewatch.File) (*config.Config, error) {
	return config.Parse(filepath.Dir(n.Gateway.File), files[0].Content)
}

func (n *node) invalidGateway(err error) error {
	return fmt.Errorf("%s is not a valid gateway file:\n%w", n.Gateway.File, err)
}

func (n *node) reloadGateway(files []filewatch.File, err error) {
	var config *config.Config
	if err == nil {
		config, err = n.parseGateway(files)
	}
	if err == nil && n.PolicyFile != "" {
		p, _ := n.policy.Engine.Policy()
		_, err = config.Against(p)
	}
	if err == nil {
		err = n.loadGateway(config)
	}
	if err == nil {
		err = n.announceGateway(config)
	}
	if err != nil {
		n.events.Emit(slog.LevelError, event.GatewayRejected, brief(err))
	}
}

func (n *node) loadGateway(config *config.Config) error {
	err := n.gateway.Load(config)
	if err != nil {
		return err
	}
	isStart := n.routes.Load() == nil
	if err := n.gateway.RecordCaches(isStart); err != nil {
		n.events.Failure(event.SaveFailed)(err)
	}
	if n.follower != nil {
		n.follower.SetGateway(n.gateway.Names(), config.Reads())
	}
	return nil
}

// announceGateway fails only by a policy file. A control plane's policy may be about to change, and until then the route refuses.
func (n *node) announceGateway(config *config.Config) error {
	p, _ := n.policy.Engine.Policy()
	warnings, err := config.Against(p)
	if err != nil && n.PolicyFile != "" {
		return n.invalidGateway(err)
	}
	n.routes.Store(config)
	n.warnOfGateway(slices.Concat(config.Warnings, warnings), err)
	n.events.Emit(
		slog.LevelInfo,
		event.GatewayLoaded,
		slog.String("source", n.Gateway.File),
		slog.Int("routes", len(config.Routes)),
	)
	return nil
}

func (n *node) warnOfGateway(warnings yamlfile.Problems, err error) {
	faults, _ := errors.AsType[yamlfile.Problems](err)
	for _, warning := range slices.Concat(warnings, faults) {
		n.events.Warning(event.GatewayWarning)(warning.String())
	}
}

// prepareGateway sets no limit on the time of a request or an answer, since either may be a stream.
func (n *node) prepareGateway(l *listener, config *tls.Config) {
	requests, cutOff := context.WithCancel(context.Background())
	server := &http.Server{
		Handler:           n.gateway,
		TLSConfig:         config,
		Protocols:         &http.Protocols{},
		BaseContext:       func(net.Listener) context.Context { return requests },
		ReadHeaderTimeout: 10 * time.Second,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    64 << 10,
		ErrorLog:          slog.NewLogLogger(n.Logger.Handler(), slog.LevelWarn),
	}
	if traces := n.observer.traces; traces != nil {
		server.Handler = traces.Gateway(n.gateway)
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	l.use(server)
	stop := l.stop
	l.stop = func(ctx context.Context) error {
		defer cutOff()
		return stop(ctx)
	}
}
