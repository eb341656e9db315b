package broker

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/weirhq/weir/internal/base/tlsconfig"
)

// urlPattern picks out the list of hosts, which net/url cannot read.
var urlPattern = regexp.MustCompile(`^([a-z]+)://((?:[^/?#]*@)?)([^/?#]+)/?(\?[^#@]*)?$`)

// Address is a parsed broker URL.
type Address struct {
	// Hosts lists each server as host:port.
	Hosts []string
	// User holds the URL's credentials, or is nil.
	User *url.Userinfo
	// TLS is the client's TLS configuration, or nil for a plain connection.
	TLS *tls.Config
	// Replicas is the option of that name, or 0 if the broker's default applies.
	Replicas int
	// Options holds all of the URL's query parameters.
	Options url.Values
}

// ParseAddress parses a URL with the given scheme and a comma-separated list of hosts. It accepts
// the named options, besides replicas, tls, ca, cert and key, and reads any TLS files. Its errors
// never quote the URL, which may hold a password.
func ParseAddress(text, scheme, defaultPort string, options ...string) (a Address, err error) {
	malformed := fmt.Errorf(
		"the URL must be like %s://user:password@host1:%s,host2:%[2]s?tls=true, with any special characters in the password percent-encoded",
		scheme,
		defaultPort,
	)
	parts := urlPattern.FindStringSubmatch(text)
	if parts == nil || parts[1] != scheme {
		return a, malformed
	}
	for host := range strings.SplitSeq(parts[3], ",") {
		u, err := url.Parse("//" + parts[2] + strings.TrimPrefix(strings.TrimSpace(host), scheme+"://"))
		if err != nil || u.Hostname() == "" {
			return a, malformed
		}
		a.Hosts = append(a.Hosts, net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), defaultPort)))
		a.User = u.User
	}
	a.Options, err = url.ParseQuery(strings.TrimPrefix(parts[4], "?"))
	if err != nil {
		return a, malformed
	}
	options = append(options, "replicas", "tls", "ca", "cert", "key")
	for name, values := range a.Options {
		if !slices.Contains(options, name) {
			return a, fmt.Errorf(
				"the URL has an unknown option, %.32q; the options are %s",
				name,
				strings.Join(options, ", "),
			)
		}
		if len(values) > 1 {
			return a, fmt.Errorf("the URL has the option %s twice", name)
		}
	}
	a.Replicas, err = a.Count("replicas", 5)
	if err != nil {
		return a, err
	}
	return a, a.readTLS()
}

// readTLS sets a.TLS from the options. Naming any TLS file turns TLS on.
func (a *Address) readTLS() error {
	ca := a.Options.Get("ca")
	cert := a.Options.Get("cert")
	key := a.Options.Get("key")
	hasFiles := ca+cert+key != ""
	isOn, err := strconv.ParseBool(cmp.Or(a.Options.Get("tls"), strconv.FormatBool(hasFiles)))
	switch {
	case err != nil || a.Options.Has("tls") && a.Options.Get("tls") == "":
		return errors.New("the option tls must be true or false")
	case !isOn && hasFiles:
		return errors.New("the options ca, cert and key cannot go with tls=false")
	case isOn:
		a.TLS, err = tlsconfig.Client(ca, cert, key)
	}
	return err
}

// Count returns the value of a numeric option, or 0 if it is absent. It returns an error unless the
// value is from 1 to most.
func (a *Address) Count(name string, most int) (int, error) {
	n, err := strconv.Atoi(a.Options.Get(name))
	if a.Options.Has(name) && (err != nil || n < 1 || n > most) {
		return 0, fmt.Errorf("the option %s must be from 1 to %d", name, most)
	}
	return n, nil
}
