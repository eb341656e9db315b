package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"

	"github.com/weirhq/weir/internal/tlsfiles"
)

// Certificates are the paths of PEM files. With ClientCA, clients need a certificate.
type Certificates struct{ Cert, Key, ClientCA string }

func (c Certificates) config() (*tls.Config, error) {
	if c == (Certificates{}) {
		return nil, nil
	}
	return tlsfiles.Server(c.ClientCA, c.Cert, c.Key)
}

func (c Certificates) or(other Certificates) Certificates {
	return Certificates{cmp.Or(c.Cert, other.Cert), cmp.Or(c.Key, other.Key), cmp.Or(c.ClientCA, other.ClientCA)}
}

// listener is a bound address and the server for it.
type listener struct {
	purpose, scheme string
	socket          net.Listener
	serve           func() error
	// stop lets calls in progress end, until the context does.
	stop func(context.Context) error
}

type listeners []*listener

func (ls listeners) close() {
	for _, l := range ls {
		_ = l.socket.Close() // a server that ran has closed it already
	}
}

// listen returns those that it bound, even with an error.
func (n *node) listen() (ls listeners, err error) {
	for _, plan := range []struct {
		purpose, flag, address string
		certificates           Certificates
		needsNoToken           bool
		prepare                func(*listener, *tls.Config) error
	}{
		{"decisions", "--listen", n.Listen, n.TLS, false, n.prepareDecisions},
		{"grpc", "--grpc-listen", n.GRPC.Listen, n.GRPC.TLS.or(n.TLS), false, n.prepareGRPC},
		{"admin", "--admin-listen", n.AdminListen, Certificates{Cert: n.TLS.Cert, Key: n.TLS.Key}, true, n.prepareAdmin},
		{"gateway", "--gateway-listen", n.Gateway.Listen, n.Gateway.TLS.or(Certificates{Cert: n.TLS.Cert, Key: n.TLS.Key}), true, n.prepareGateway},
	} {
		if plan.address == Off || plan.purpose == "gateway" && n.gateway == nil {
			continue
		}
		config, err := plan.certificates.config()
		if err != nil {
			return ls, err
		}
		l := &listener{purpose: plan.purpose, scheme: "http"}
		guarded := plan.needsNoToken || n.APIToken != "" || plan.certificates.ClientCA != "" || n.AllowAnonymous
		if l.socket, err = bind(plan.flag, plan.address, guarded); err != nil {
			return ls, err
		}
		if ls = append(ls, l); config != nil {
			l.scheme = "https"
		}
		if err := plan.prepare(l, config); err != nil {
			return ls, err
		}
	}
	if len(ls) == 0 {
		return nil, errors.New("every listener is off")
	}
	return ls, nil
}

func bind(flag, address string, guarded bool) (net.Listener, error) {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return nil, fmt.Errorf("%s %q must be a host and port, like 127.0.0.1:8080, or off", flag, address)
	}
	resolved, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	if !guarded && !resolved.IP.IsLoopback() {
		return nil, fmt.Errorf("%s %s is not a loopback address, so anyone who reaches it could spend any quota: set --api-token or --tls-client-ca, or accept that with --allow-anonymous", flag, address)
	}
	socket, err := net.ListenTCP("tcp", resolved)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	return socket, nil
}

// url reaches the listener from its own machine.
func (l *listener) url() string {
	address := *l.socket.Addr().(*net.TCPAddr)
	if address.IP.IsUnspecified() {
		address.IP = net.IPv4(127, 0, 0, 1)
	}
	return l.scheme + "://" + address.String()
}
