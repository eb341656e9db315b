package cli

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/server"
	"github.com/weirhq/weir/internal/store/memory"
	"github.com/weirhq/weir/internal/store/redis"
	"github.com/weirhq/weir/internal/wire"
)

func (a *app) serveCommand() *cobra.Command {
	config, level := server.Config{Dialect: wire.IETF}, "info"
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run a node",
		Long: "Run a node. With no --policy it serves the starter policy that 'weir init' writes.\n" +
			"Every flag is also an environment variable: --api-token is WEIR_API_TOKEN.",
		Example: "  weir serve --policy weir.yaml --store redis://localhost:6379",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return a.serve(cmd.Context(), config, level) },
	}
	f := cmd.Flags()
	f.SortFlags = false
	f.StringVar(&config.PolicyFile, "policy", "", "the policy `file`, reloaded when it changes")
	f.StringVar(&config.Listen, "listen", "127.0.0.1:8080", "the `address` for decisions over HTTP, or off")
	f.StringVar(&config.AdminListen, "admin-listen", "127.0.0.1:8082", "the `address` for weir's own commands, or off")
	f.StringVar(&config.Store.Address, "store", "memory", "memory, or a redis:// or rediss:// `URL`")
	f.StringVar(&config.Store.Namespace, "namespace", redis.DefaultNamespace, "the `name` that keeps applications apart on one Redis")
	f.DurationVar(&config.Store.Timeout, "store-timeout", redis.DefaultTimeout, "the longest wait for Redis")
	f.IntVar(&config.Store.MaxKeys, "max-keys", memory.DefaultMaxKeys, "the most counters and tickets that the memory store holds")
	f.StringVar(&config.Store.DataDir, "data-dir", defaultDataDir, "the `folder` for the counter snapshot and the admin token")
	f.StringVar(&config.APIToken, "api-token", "", "the `token` that callers must send as Weir-Token")
	f.StringVar(&config.AdminToken, "admin-token", "", "the admin `token`, in place of the one in the data dir")
	f.BoolVar(&config.AllowAnonymous, "allow-anonymous", false, "serve decisions beyond loopback with no token or client certificate")
	f.StringVar(&config.TLSCert, "tls-cert", "", "serve TLS with the certificate in this PEM `file`")
	f.StringVar(&config.TLSKey, "tls-key", "", "the PEM `file` with that certificate's key")
	f.StringVar(&config.TLSClientCA, "tls-client-ca", "", "give decisions only to clients with a certificate from an authority in this PEM `file`")
	f.Var(oneOf(&config.Dialect, wire.IETF, wire.XRateLimit, wire.Both), "headers", "which headers describe quotas")
	f.DurationVar(&config.DrainDelay, "drain-delay", 0, "how long to go on serving after SIGTERM, while /readyz fails")
	f.Var(oneOf(&level, "debug", "info", "warn", "error"), "log-level", "debug logs every decision")
	return cmd
}

func (a *app) serve(ctx context.Context, config server.Config, levelName string) error {
	var level slog.Level
	if err := cmp.Or(
		atLeast("store-timeout", config.Store.Timeout, time.Millisecond),
		atLeast("max-keys", config.Store.MaxKeys, 1),
		atLeast("drain-delay", config.DrainDelay, 0),
		level.UnmarshalText([]byte(levelName)),
	); err != nil {
		return err
	}
	config.Store.DataDir = cmp.Or(config.Store.DataDir, defaultDataDir)
	options := &slog.HandlerOptions{Level: level}
	if config.Logger = slog.New(slog.NewTextHandler(os.Stderr, options)); a.json {
		config.Logger = slog.New(slog.NewJSONHandler(os.Stderr, options))
	}
	config.OnNewAdminToken = func(token string) {
		if isTerminal(os.Stderr) {
			fmt.Fprintln(os.Stderr, "Admin token:", token)
		}
	}
	// Files reload by themselves, and the signal that asks for it must not end the node.
	signal.Ignore(syscall.SIGHUP)
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	return server.Run(ctx, config)
}
