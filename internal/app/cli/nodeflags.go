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

// nodeFlags are the flags that say how a command reaches a node.
type nodeFlags struct{ admin, token, dataDir, ca, cert, key string }

func (n *nodeFlags) register(f *pflag.FlagSet) {
	f.StringVar(&n.admin, "admin", "",
		"the node's admin `URL` (default: from the data dir, else http://127.0.0.1:8082)")
	f.StringVar(&n.token, "token", "", "the `token` to send to the node (default: the admin token in the data dir)")
	f.StringVar(&n.dataDir, "data-dir", defaultDataDir, "the data `folder` of a node on this machine")
	f.StringVar(&n.ca, "ca", "", "trust the CA certificates in this PEM `file`")
	f.StringVar(&n.cert, "client-cert", "", "present the client certificate in this PEM `file`")
	f.StringVar(&n.key, "client-key", "", "the PEM `file` with the key for --client-cert")
}

func (n *nodeFlags) connect() (*client.Client, error) { return n.connectFor(10 * time.Second) }

// connectFor returns a client whose calls have the given timeout. The address and the token default
// to those in the data dir.
func (n *nodeFlags) connectFor(timeout time.Duration) (*client.Client, error) {
	// Errors from the data dir are ignored, since without a token the node says what is missing.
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

// isLoopback reports whether a URL points to this machine. The stored token must not be sent to any
// other.
func isLoopback(address string) bool {
	u, err := url.Parse(address)
	if err != nil {
		return false
	}
	ip, _ := netip.ParseAddr(u.Hostname())
	return ip.IsLoopback() || u.Hostname() == "localhost"
}
