// Package redisconn is what the clients of Redis have in common: addresses, settings and errors.
package redisconn

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/base/tlsconfig"
)

// urlPattern picks out the list of hosts, which net/url cannot read.
var urlPattern = regexp.MustCompile(`^(?:(rediss?)(?:\+(sentinel|cluster))?|unix)://((?:[^/?#]*@)?)([^/?#]*)(.*)$`)

var namespacePattern = regexp.MustCompile(`^[A-Za-z0-9._:-]{1,64}$`)

// CheckNamespace refuses one that could not start a key.
func CheckNamespace(namespace string) error {
	if !namespacePattern.MatchString(namespace) {
		return fmt.Errorf("namespace %q must be 1 to 64 letters, digits or any of . _ : -", namespace)
	}
	return nil
}

// IsURL reports whether the address has a scheme of Redis.
func IsURL(address string) bool { return urlPattern.MatchString(address) }

// ParseURL never quotes the URL, which may hold a password.
func ParseURL(address string) (option rueidis.ClientOption, isCluster bool, err error) {
	parts := urlPattern.FindStringSubmatch(address)
	if parts == nil {
		return option, false, errors.New("it has no scheme of Redis")
	}
	scheme := cmp.Or(parts[1], "unix")
	topology := parts[2]
	hosts := parts[4]
	u, err := url.Parse(scheme + "://" + parts[3] + parts[5])
	if err != nil || strings.Contains(parts[5], "@") && scheme != "unix" && !strings.Contains(u.RawQuery, "@") {
		return option, false, errors.New("it is malformed; percent-encode any special characters in the password")
	}
	query := u.Query()
	if err := checkOptions(query, scheme, topology); err != nil {
		return option, false, err
	}
	var primary string
	u.RawQuery = ""
	if scheme != "unix" {
		primary, u.Path, err = splitPath(u.Path, topology)
		if err != nil {
			return option, false, err
		}
	}
	option, err = rueidis.ParseURL(u.String())
	if err == nil && scheme != "unix" {
		option.InitAddress, err = parseHosts(hosts, topology)
	}
	if err == nil && scheme == "rediss" {
		option.TLSConfig, err = tlsconfig.Client(query.Get("ca"), query.Get("cert"), query.Get("key"))
		option.DialCtxFn = dialTLS(serverNames(option.InitAddress, query.Get("server_name")))
	}
	option.ForceSingleClient = topology == ""
	option.Sentinel = rueidis.SentinelOption{
		MasterSet: primary,
		Username:  query.Get("sentinel_user"),
		Password:  query.Get("sentinel_password"),
		TLSConfig: option.TLSConfig,
	}
	return option, topology == "cluster", err
}

func checkOptions(query url.Values, scheme, topology string) error {
	forTLS := []string{"ca", "cert", "key", "server_name"}
	forSentinel := []string{"sentinel_user", "sentinel_password"}
	for name := range query {
		switch {
		case slices.Contains(forTLS, name) && scheme != "rediss":
			return fmt.Errorf("option %q needs rediss://", name)
		case slices.Contains(forSentinel, name) && topology != "sentinel":
			return fmt.Errorf("option %q needs redis+sentinel://", name)
		case !slices.Contains(forTLS, name) && !slices.Contains(forSentinel, name):
			return fmt.Errorf(
				"unknown option %q; the options are %s",
				name,
				strings.Join(append(forTLS, forSentinel...), ", "),
			)
		}
	}
	return nil
}

// splitPath gives Sentinel's name for the primary, and a path with only the database.
func splitPath(path, topology string) (primary, database string, err error) {
	database = strings.Trim(path, "/")
	if topology == "sentinel" {
		primary, database, _ = strings.Cut(database, "/")
		if primary == "" {
			return "", "", errors.New(
				"its path must name the primary, as in redis+sentinel://host1:26379,host2:26379/mymaster",
			)
		}
	}
	number, err := strconv.ParseUint(cmp.Or(database, "0"), 10, 16)
	if err != nil {
		return "", "", errors.New("its path must end in a database number, if any, as in redis://localhost:6379/0")
	}
	if number != 0 && topology == "cluster" {
		return "", "", errors.New("a Cluster has only database 0")
	}
	return primary, "/" + database, nil
}

func parseHosts(list, topology string) (addresses []string, err error) {
	defaultPort := "6379"
	if topology == "sentinel" {
		defaultPort = "26379"
	}
	for host := range strings.SplitSeq(list, ",") {
		u, err := url.Parse("//" + strings.TrimSpace(host))
		if err != nil {
			return nil, errors.New("a host is malformed; percent-encode any special characters in the password")
		}
		addresses = append(
			addresses,
			net.JoinHostPort(cmp.Or(u.Hostname(), "localhost"), cmp.Or(u.Port(), defaultPort)),
		)
	}
	if len(addresses) > 1 && topology == "" {
		return nil, errors.New("several hosts need redis+sentinel:// or redis+cluster://")
	}
	return addresses, nil
}
