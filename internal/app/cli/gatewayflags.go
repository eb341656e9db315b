package cli

import (
	"github.com/spf13/pflag"

	"github.com/weirhq/weir/internal/app/server"
)

func addGatewayFlags(f *pflag.FlagSet, gateway *server.Gateway) {
	f.StringVar(&gateway.File, "gateway", "", "run a gateway by this `file`, reloaded when it changes")
	f.StringVar(&gateway.Listen, "gateway-listen", "127.0.0.1:8000", "the gateway's `address`, or off")
	f.StringVar(&gateway.TLS.Cert, "gateway-tls-cert", "", "as --tls-cert, a `file` for the gateway alone")
	f.StringVar(&gateway.TLS.Key, "gateway-tls-key", "", "as --tls-key, a `file` for the gateway alone")
	f.StringVar(
		&gateway.TLS.ClientCA,
		"gateway-tls-client-ca",
		"",
		"let only clients with a certificate from an authority in this PEM `file` use the gateway",
	)
	f.StringVar(
		&gateway.CacheStore,
		"cache-store",
		"",
		"memory, or the `URL` of a Redis for the gateway's cache (default: a small part of that of --store)",
	)
}
