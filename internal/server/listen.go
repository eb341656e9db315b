package server

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/front/httpapi"
	"github.com/weirhq/weir/internal/nodefile"
	"github.com/weirhq/weir/internal/tlsfiles"
	"github.com/weirhq/weir/internal/wire"
)

// listener is a bound address and the server for it.
type listener struct {
	purpose string
	socket  net.Listener
	secure  bool
	guard   httpapi.Guard
	server  *http.Server
}

type listeners []*listener

func (ls listeners) close() {
	for _, l := range ls {
		_ = l.socket.Close() // a server that ran has closed it already
	}
}

// listen returns those that it bound, even with an error.
func (n *node) listen() (ls listeners, err error) {
	n.APIToken, n.AdminToken = strings.TrimSpace(n.APIToken), strings.TrimSpace(n.AdminToken)
	if err := cmp.Or(wire.CheckToken(n.APIToken), wire.CheckToken(n.AdminToken)); err != nil {
		return nil, err
	}
	if n.Listen != Off {
		if err := n.checkExposure("--listen", n.Listen); err != nil {
			return ls, err
		}
		l, err := n.bind("decisions", "--listen", n.Listen, n.TLSClientCA)
		if err != nil {
			return ls, err
		}
		l.guard, ls = httpapi.Guard{Token: n.APIToken}, append(ls, l)
	}
	if n.AdminListen != Off {
		l, err := n.bind("admin", "--admin-listen", n.AdminListen, "")
		if err != nil {
			return ls, err
		}
		ls = append(ls, l)
		if err := n.guardAdmin(l); err != nil {
			return ls, fmt.Errorf("use the data dir: %w", err)
		}
	}
	if len(ls) == 0 {
		return nil, errors.New("every listener is off")
	}
	return ls, nil
}

// checkExposure leaves an address that does not resolve for listenTCP to explain.
func (n *node) checkExposure(flag, address string) error {
	resolved, _ := net.ResolveTCPAddr("tcp", address)
	if resolved == nil || resolved.IP.IsLoopback() || n.APIToken != "" || n.TLSClientCA != "" || n.AllowAnonymous {
		return nil
	}
	return fmt.Errorf("%s %s is not a loopback address, so anyone who reaches it could spend any quota: set --api-token or --tls-client-ca, or accept that with --allow-anonymous", flag, address)
}

func (n *node) tlsConfig(clientCA string) (config *tls.Config, err error) {
	if n.TLSCert == "" && n.TLSKey == "" && clientCA == "" {
		return nil, nil
	}
	return tlsfiles.Server(clientCA, n.TLSCert, n.TLSKey)
}

func (n *node) bind(purpose, flag, address, clientCA string) (*listener, error) {
	config, err := n.tlsConfig(clientCA)
	if err != nil {
		return nil, err
	}
	socket, err := listenTCP(flag, address)
	if err != nil {
		return nil, err
	}
	return &listener{purpose: purpose, socket: socket, secure: config != nil, server: &http.Server{
		TLSConfig:         config,
		ReadHeaderTimeout: 5 * time.Second,
		ReadTimeout:       30 * time.Second,
		WriteTimeout:      wire.MaxWait + time.Minute,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    64 << 10,
		ErrorLog:          slog.NewLogLogger(n.Logger.Handler(), slog.LevelWarn),
	}}, nil
}

func listenTCP(flag, address string) (net.Listener, error) {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return nil, fmt.Errorf("%s %q must be a host and port, like 127.0.0.1:8080, or off", flag, address)
	}
	socket, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	return socket, nil
}

func (n *node) guardAdmin(l *listener) (err error) {
	dir, token := nodefile.Dir(n.Store.DataDir), n.AdminToken
	if token == "" {
		var created bool
		if token, created, err = dir.EnsureToken(); err != nil {
			return err
		}
		if created {
			n.Logger.Info("admin_token_written", "file", dir.TokenPath())
			n.OnNewAdminToken(token)
		}
	}
	l.guard = httpapi.Guard{Token: token, Bearer: true}
	return dir.SetAddress(l.url())
}

func (n *node) handler(l *listener) http.Handler {
	return httpapi.New(httpapi.Options{Engine: n.engine, Guard: l.guard, Dialect: n.Dialect, Draining: n.draining.Load})
}

// url reaches the listener from its own machine.
func (l *listener) url() string {
	address := *l.socket.Addr().(*net.TCPAddr)
	if address.IP.IsUnspecified() {
		address.IP = net.IPv4(127, 0, 0, 1)
	}
	if l.secure {
		return "https://" + address.String()
	}
	return "http://" + address.String()
}

func (l *listener) serve() error {
	if l.secure {
		return l.server.ServeTLS(l.socket, "", "")
	}
	return l.server.Serve(l.socket)
}
