package server

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/filewatch"
	"github.com/weirhq/weir/internal/frontend/envoy"
	"github.com/weirhq/weir/internal/frontend/envoyconfig"
)

// GRPC is the settings of the gRPC listener.
type GRPC struct {
	Listen string
	// TLS replaces each part of the node's that it has.
	TLS Certificates
	// ClientSAN is a name that a client's certificate must have.
	ClientSAN                            string
	MaxConnectionAge, MaxConnectionGrace time.Duration
}

func (n *node) prepareGRPC(l *listener, config *tls.Config) {
	if name := n.GRPC.ClientSAN; name != "" {
		config.VerifyConnection = func(state tls.ConnectionState) error { return state.PeerCertificates[0].VerifyHostname(name) }
	}
	options := envoy.ServerOptions{
		TLS:                config,
		Token:              n.APIToken,
		MaxConnectionAge:   n.GRPC.MaxConnectionAge,
		MaxConnectionGrace: n.GRPC.MaxConnectionGrace,
	}
	if traces := n.observer.traces; traces != nil {
		options.JoinTrace = traces.JoinGRPC
	}
	server := envoy.NewServer(n.envoy, options)
	n.onDrain = server.Health.Shutdown
	l.serve = func() error { return server.Serve(l.socket) }
	l.stop = func(ctx context.Context) error {
		defer context.AfterFunc(ctx, server.Stop)()
		server.GracefulStop()
		return ctx.Err()
	}
}

// followEnvoyFiles reloads them whenever they change from that content, until the context ends.
func (n *node) followEnvoyFiles(ctx context.Context, loaded []filewatch.File) {
	envoyconfig.Source(n.EnvoyConfig).Follow(ctx, loaded, func(files []filewatch.File, err error) {
		if err == nil {
			err = n.setEnvoyFiles(files)
		}
		if err != nil {
			n.events.Emit(slog.LevelError, event.EnvoyRejected, brief(err))
		}
	})
}

func (n *node) setEnvoyFiles(files []filewatch.File) error {
	config, err := envoyconfig.Parse(files, n.Envoy.MergeDomains)
	if err != nil {
		return err
	}
	// A folder that is being replaced must not lift every limit.
	if len(files) == 0 && n.envoyLoaded {
		return fmt.Errorf("%s has no files left", n.EnvoyConfig)
	}
	n.envoyLoaded = len(files) > 0
	if !n.envoyLoaded {
		config.Warnings = append(config.Warnings, n.EnvoyConfig+" has no files")
	}
	n.envoy.SetConfig(config)
	n.events.Emit(
		slog.LevelInfo,
		event.EnvoyLoaded,
		slog.String("source", n.EnvoyConfig),
		slog.Int("domains", len(config.Domains)),
	)
	n.warn(config.Warnings)
	return nil
}
