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

// GRPC configures the gRPC listener, which serves Envoy's rate limit protocol.
type GRPC struct {
	// Listen is the listener's address, or Off.
	Listen string
	// TLS overrides Config.TLS for this listener, in each field that is not empty.
	TLS Certificates
	// ClientSAN, if not empty, is a subject alternative name that each client's certificate must
	// have.
	ClientSAN string
	// MaxConnectionAge is how long a connection lasts before its client is told to reconnect.
	MaxConnectionAge time.Duration
	// MaxConnectionGrace is how long in-flight calls get to finish after MaxConnectionAge.
	MaxConnectionGrace time.Duration
}

// prepareGRPC builds the gRPC server for l. A nil config means no TLS.
func (n *node) prepareGRPC(l *listener, config *tls.Config) {
	if name := n.GRPC.ClientSAN; name != "" {
		config.VerifyConnection = func(state tls.ConnectionState) error {
			return state.PeerCertificates[0].VerifyHostname(name)
		}
	}
	options := envoy.ServerOptions{
		TLS:                config,
		Token:              n.APIToken,
		MaxConnectionAge:   n.GRPC.MaxConnectionAge,
		MaxConnectionGrace: n.GRPC.MaxConnectionGrace,
	}
	options.ErrorLog = slog.NewLogLogger(n.Logger.Handler(), slog.LevelWarn)
	if traces := n.observer.traces; traces != nil {
		options.JoinTrace = traces.JoinGRPC
	}
	server := envoy.NewServer(n.envoy, options)
	n.onDrain = server.Health.Shutdown
	l.serve = func() error { return server.Serve(l.socket) }
	l.stop = server.Shutdown
}

// followEnvoyFiles reloads Envoy's configuration files whenever they change, starting from the
// content in loaded. It keeps the last good configuration if they are invalid, and blocks until ctx
// ends.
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

// setEnvoyFiles parses Envoy's configuration files, and puts them in force. After an error the
// previous configuration stays.
func (n *node) setEnvoyFiles(files []filewatch.File) error {
	config, err := envoyconfig.Parse(files, n.Envoy.MergeDomains)
	if err != nil {
		return err
	}
	// A folder can be empty for a moment while it is being replaced. That must not remove every
	// limit.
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
	n.logPolicyWarnings(config.Warnings)
	return nil
}
