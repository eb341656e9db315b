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

// serverNames returns the names that a server's certificate may have: the URL's server_name option,
// if given, and each of its hosts that is not an IP address.
func serverNames(addresses []string, given string) (names []string) {
	if given != "" {
		names = append(names, given)
	}
	for _, address := range addresses {
		host, _, _ := net.SplitHostPort(address) // parseHosts built the address, so it is valid.
		if _, err := netip.ParseAddr(host); err != nil {
			names = append(names, host)
		}
	}
	return names
}

// dialTLS returns a dial function that accepts a certificate for the dialled host or for any of
// names. A Cluster or a Sentinel often announces IP addresses, while its certificates have only the
// name in the URL.
//
// If the first handshake fails on the name, the function makes a second with a name that the
// certificate has. That way crypto/tls does all the verification.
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
