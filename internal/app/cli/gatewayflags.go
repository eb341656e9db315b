package cli

import (
	"github.com/spf13/pflag"

	"github.com/weirhq/weir/internal/app/server"
)

func addGatewayFlags(f *pflag.FlagSet, gateway *server.Gateway) {
	f.StringVar(&gateway.File, "gateway", "",
		"run a gateway configured by this `file`, which is reloaded when it changes")
	f.StringVar(&gateway.Listen, "gateway-listen", "127.0.0.1:8000", "the gateway's `address`, or off")
	f.StringVar(&gateway.TLS.Cert, "gateway-tls-cert", "",
		"a certificate `file` for the gateway, in place of --tls-cert")
	f.StringVar(&gateway.TLS.Key, "gateway-tls-key", "", "a key `file` for the gateway, in place of --tls-key")
	f.StringVar(&gateway.TLS.ClientCA, "gateway-tls-client-ca", "",
		"require the gateway's clients to have a certificate from a CA in this PEM `file`")
	f.StringVar(&gateway.CacheStore, "cache-store", "",
		"where the gateway caches: memory, or a Redis `URL` (default: a small part of the Redis in --store)")
}
