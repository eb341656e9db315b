package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"

	"github.com/weirhq/weir/internal/base/tlsconfig"
)

// Certificates are the paths of PEM files. With ClientCA, clients need a certificate.
type Certificates struct{ Cert, Key, ClientCA string }

func (c Certificates) config() (*tls.Config, error) {
	if c == (Certificates{}) {
		return nil, nil
	}
	return tlsconfig.Server(c.ClientCA, c.Cert, c.Key)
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
	// prepare makes the server, which sets serve and stop.
	prepare func()
}

type listeners []*listener

func (ls listeners) close() {
	for _, l := range ls {
		_ = l.socket.Close() // a server that ran has closed it already
	}
}

// checkListeners finds a port that is taken, or a bad certificate, before anything has changed. It
// frees the ports again: while a node waits for its store or its policy, callers must be refused
// at once, so that they try another node.
func (n *node) checkListeners() error {
	ls, err := n.bindAll()
	ls.close()
	return err
}

// listen binds the listeners and makes their servers, unless it has done so already.
func (n *node) listen() (err error) {
	if n.listeners != nil {
		return nil
	}
	n.listeners, err = n.bindAll()
	if err != nil {
		return err
	}
	for _, l := range n.listeners {
		l.prepare()
	}
	return nil
}

// bindAll returns those that it bound, even with an error.
func (n *node) bindAll() (ls listeners, err error) {
	for _, plan := range []struct {
		purpose, flag, address string
		certificates           Certificates
		needsNoToken           bool
		prepare                func(*listener, *tls.Config)
	}{
		{"decisions", "--listen", n.Listen, n.TLS, false, n.prepareDecisions},
		{"grpc", "--grpc-listen", n.GRPC.Listen, n.GRPC.TLS.or(n.TLS), false, n.prepareGRPC},
		{"admin", "--admin-listen", n.AdminListen, Certificates{Cert: n.TLS.Cert, Key: n.TLS.Key}, true, n.prepareAdmin},
		{"gateway", "--gateway-listen", n.Gateway.Listen, n.Gateway.TLS.or(Certificates{Cert: n.TLS.Cert, Key: n.TLS.Key}), true, n.prepareGateway},
	} {
		if plan.address == Off || plan.purpose == "gateway" && n.Gateway.File == "" {
			continue
		}
		config, err := plan.certificates.config()
		if err != nil {
			return ls, err
		}
		if plan.purpose == "grpc" && n.GRPC.ClientSAN != "" && plan.certificates.ClientCA == "" {
			return ls, errors.New("--grpc-tls-client-san needs a client CA")
		}
		l := &listener{purpose: plan.purpose, scheme: "http"}
		l.prepare = func() { plan.prepare(l, config) }
		guarded := plan.needsNoToken || n.APIToken != "" || plan.certificates.ClientCA != "" || n.AllowAnonymous
		l.socket, err = bind(plan.flag, plan.address, guarded)
		if err != nil {
			return ls, err
		}
		if config != nil {
			l.scheme = "https"
		}
		ls = append(ls, l)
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
		return nil, fmt.Errorf(
			"%s %s is not a loopback address, so anyone who reaches it could spend any quota: set --api-token or --tls-client-ca, or accept that with --allow-anonymous",
			flag,
			address,
		)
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
