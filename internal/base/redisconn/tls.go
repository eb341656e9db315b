package redisconn

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/netip"
	"slices"
)

// serverNames are the names that the URL vouches for: those of its hosts, and its server_name.
func serverNames(addresses []string, given string) (names []string) {
	if given != "" {
		names = append(names, given)
	}
	for _, address := range addresses {
		host, _, _ := net.SplitHostPort(address) // parseHosts joined them
		if _, err := netip.ParseAddr(host); err != nil {
			names = append(names, host)
		}
	}
	return names
}

// dialTLS accepts a certificate for the host that it dials, or for one of the names. A Cluster or
// a Sentinel often announces IP addresses, while the certificates have only the URL's name.
//
// It learns from a first handshake which name to ask for in a second, so that each one is
// verified in full by crypto/tls.
func dialTLS(names []string) func(context.Context, string, *net.Dialer, *tls.Config) (net.Conn, error) {
	return func(ctx context.Context, address string, dialer *net.Dialer, config *tls.Config) (net.Conn, error) {
		secure := tls.Dialer{NetDialer: dialer, Config: config}
		conn, err := secure.DialContext(ctx, "tcp", address)
		mismatch, ok := errors.AsType[x509.HostnameError](err)
		if !ok {
			return conn, err
		}
		i := slices.IndexFunc(names, func(name string) bool { return mismatch.Certificate.VerifyHostname(name) == nil })
		if i < 0 {
			return nil, err
		}
		secure.Config = config.Clone()
		secure.Config.ServerName = names[i]
		return secure.DialContext(ctx, "tcp", address)
	}
}
