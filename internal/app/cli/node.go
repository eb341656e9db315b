package cli

import (
	"cmp"
	"fmt"
	"net/netip"
	"net/url"
	"os"
	"time"

	"github.com/spf13/pflag"

	"github.com/weirhq/weir/internal/api/client"
	"github.com/weirhq/weir/internal/base/nodefile"
	"github.com/weirhq/weir/internal/base/tlsconfig"
)

// nodeFlags say how a command reaches a node.
type nodeFlags struct{ admin, token, dataDir, ca, cert, key string }

func (n *nodeFlags) register(f *pflag.FlagSet) {
	f.StringVar(&n.admin, "admin", "", "the node's `URL` (default: from the data dir, else http://127.0.0.1:8082)")
	f.StringVar(&n.token, "token", "", "the `token` for it (default: the admin token in the data dir)")
	f.StringVar(&n.dataDir, "data-dir", defaultDataDir, "the data `folder` of a node on this machine")
	f.StringVar(&n.ca, "ca", "", "trust the authorities in this PEM `file`")
	f.StringVar(&n.cert, "client-cert", "", "present the certificate in this PEM `file`")
	f.StringVar(&n.key, "client-key", "", "the PEM `file` with that certificate's key")
}

func (n *nodeFlags) connect() (*client.Client, error) { return n.connectFor(10 * time.Second) }

func (n *nodeFlags) connectFor(timeout time.Duration) (*client.Client, error) {
	// Without these files the node says what is missing.
	dir := nodefile.Dir(n.dataDir)
	own, _ := dir.Address()
	if own == "" && n.admin == "" && n.dataDir != defaultDataDir {
		return nil, fmt.Errorf(
			"no node with an admin listener has started in %s; start one, or give its URL as --admin",
			n.dataDir,
		)
	}
	address := cmp.Or(n.admin, own, "http://127.0.0.1:8082")
	token := n.token
	if token == "" && (address == own || isLoopback(address)) {
		stored, _ := dir.Token()
		token = cmp.Or(os.Getenv("WEIR_ADMIN_TOKEN"), stored)
	}
	config, err := tlsconfig.Client(n.ca, n.cert, n.key)
	if err != nil {
		return nil, err
	}
	c, err := client.New(client.Options{Nodes: []string{address}, Token: token, TLS: config, Timeout: timeout})
	if err != nil {
		return nil, usageError{err}
	}
	return c, nil
}

// isLoopback keeps the stored token from going to another machine.
func isLoopback(address string) bool {
	u, err := url.Parse(address)
	if err != nil {
		return false
	}
	ip, _ := netip.ParseAddr(u.Hostname())
	return ip.IsLoopback() || u.Hostname() == "localhost"
}
