package cli

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
)

// envoyEnvironment copies the environment variables of envoyproxy/ratelimit into the flags that are
// not otherwise set.
type envoyEnvironment struct {
	flags *pflag.FlagSet
	// used names the variables that have been read.
	used []string
	// err joins all mistakes found so far.
	err error
}

// ignoredPattern matches variables of envoyproxy/ratelimit. Weir warns of each match that it has
// not read.
var ignoredPattern = regexp.MustCompile(
	`^((REDIS|MEMCACHE|STATSD|PROMETHEUS|TRACING|RUNTIME|CONFIG_GRPC_XDS|XDS_CLIENT|USE_DOG)_\w+|` +
		`GRPC_(UDS|SERVER_\w+|CLIENT_\w+)|USE_STATSD|USE_PROMETHEUS|DISABLE_STATS|EXTRA_TAGS|` +
		`STATS_FLUSH_INTERVAL|DEBUG_(HOST|PORT)|EXPIRATION_JITTER_MAX_SECONDS|` +
		`LOCAL_CACHE_SIZE_IN_BYTES|STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT|` +
		`HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED|FORCE_START_WITHOUT_INITIAL_CONFIG)$`,
)

// readEnvoyEnvironment sets flags from the variables of envoyproxy/ratelimit, and returns the names
// of the variables that it ignores. It does nothing unless the node has Envoy files, since a name
// such as PORT means something else elsewhere.
func readEnvoyEnvironment(flags *pflag.FlagSet) (ignored []string, err error) {
	e := &envoyEnvironment{flags: flags}
	root := e.get("RUNTIME_ROOT")
	folder := e.get("RUNTIME_SUBDIRECTORY")
	app := e.get("RUNTIME_APPDIRECTORY")
	if root+folder != "" {
		path := filepath.Join(cmp.Or(root, "/srv/runtime_data/current"), folder, cmp.Or(app, "config"))
		e.set("RUNTIME_ROOT", "envoy-config", path)
	}
	if flags.Lookup("envoy-config").Value.String() == "" {
		return nil, nil
	}
	// These need no flag. Weir notices a change whether the files or their symlink are replaced.
	e.get("RUNTIME_WATCH_ROOT")
	e.get("RUNTIME_IGNOREDOTFILES")
	e.only("CONFIG_TYPE", "FILE")
	e.copyTo("SHADOW_MODE", "envoy-shadow-mode")
	e.copyTo("QUOTA_MODE", "envoy-quota-mode")
	e.copyTo("MERGE_DOMAIN_CONFIG", "envoy-merge-domains")
	e.copyTo("RESPONSE_DYNAMIC_METADATA", "envoy-dynamic-metadata")
	e.copyTo("NEAR_LIMIT_RATIO", "envoy-near-limit-ratio")
	e.copyTo("LIMIT_RESPONSE_HEADERS_ENABLED", "envoy-response-headers")
	e.copyTo("LIMIT_LIMIT_HEADER", "envoy-limit-header")
	e.copyTo("LIMIT_REMAINING_HEADER", "envoy-remaining-header")
	e.copyTo("LIMIT_RESET_HEADER", "envoy-reset-header")
	e.copyTo("GRPC_MAX_CONNECTION_AGE", "grpc-max-connection-age")
	e.copyTo("GRPC_MAX_CONNECTION_AGE_GRACE", "grpc-max-connection-grace")
	e.readListeners()
	e.readStore()
	e.readLogging()
	for _, variable := range os.Environ() {
		name, value, _ := strings.Cut(variable, "=")
		if value != "" && ignoredPattern.MatchString(name) && !slices.Contains(e.used, name) {
			ignored = append(ignored, name)
		}
	}
	slices.Sort(ignored)
	return ignored, e.err
}

// get returns a variable's value, and notes that the variable is not ignored.
func (e *envoyEnvironment) get(name string) string {
	e.used = append(e.used, name)
	return os.Getenv(name)
}

// fail records a mistake in the variable name. A nil err does nothing.
func (e *envoyEnvironment) fail(name string, err error) {
	if err != nil {
		e.err = errors.Join(e.err, fmt.Errorf("%s: %w", name, err))
	}
}

// set gives a flag a value that came from the variable name, unless the value is empty or the flag
// is set already.
func (e *envoyEnvironment) set(name, flag, value string) {
	if value != "" && !e.flags.Changed(flag) {
		e.fail(name, e.flags.Set(flag, value))
	}
}

// copyTo gives a flag the value of the variable name, as set does.
func (e *envoyEnvironment) copyTo(name, flag string) { e.set(name, flag, e.get(name)) }

func (e *envoyEnvironment) isOn(name string) bool {
	on, err := strconv.ParseBool(cmp.Or(e.get(name), "false"))
	e.fail(name, err)
	return on
}

// only records a mistake if a variable has any value but the supported one. Ignoring such a setting
// would silently change decisions.
func (e *envoyEnvironment) only(name, supported string) {
	if value := e.get(name); value != "" && !strings.EqualFold(value, supported) {
		e.fail(name, fmt.Errorf("%s is not supported, only %s", value, supported))
	}
}

func (e *envoyEnvironment) readListeners() {
	address := func(prefix, flag, defaultPort string) {
		host := e.get(prefix + "HOST")
		port := e.get(prefix + "PORT")
		if host != "" || port != "" {
			e.set(prefix+"PORT", flag, net.JoinHostPort(cmp.Or(host, "127.0.0.1"), cmp.Or(port, defaultPort)))
		}
	}
	address("", "listen", "8080")
	address("GRPC_", "grpc-listen", "8081")
	if e.isOn("USE_PROMETHEUS") {
		e.set("PROMETHEUS_ADDR", "admin-listen", cmp.Or(e.get("PROMETHEUS_ADDR"), "127.0.0.1:9090"))
	} else {
		address("DEBUG_", "admin-listen", "6070")
	}
	if on, err := strconv.ParseBool(os.Getenv("USE_STATSD")); err == nil && !on {
		e.get("USE_STATSD") // Weir has no StatsD, so turning it off needs no warning.
	}
	if e.isOn("GRPC_SERVER_USE_TLS") {
		e.copyTo("GRPC_SERVER_TLS_CERT", "grpc-tls-cert")
		e.copyTo("GRPC_SERVER_TLS_KEY", "grpc-tls-key")
		e.copyTo("GRPC_CLIENT_TLS_CACERT", "grpc-tls-client-ca")
		e.copyTo("GRPC_CLIENT_TLS_SAN", "grpc-tls-client-san")
		if !e.flags.Changed("grpc-tls-cert") && !e.flags.Changed("tls-cert") {
			e.fail("GRPC_SERVER_USE_TLS", errors.New("it needs GRPC_SERVER_TLS_CERT and GRPC_SERVER_TLS_KEY"))
		}
	}
}

func (e *envoyEnvironment) readStore() {
	if prefix := e.get("CACHE_KEY_PREFIX"); prefix != "" {
		// A namespace cannot hold every character that a prefix can.
		e.set("CACHE_KEY_PREFIX", "namespace", fmt.Sprintf("weir-%.8x", sha256.Sum256([]byte(prefix))))
	}
	if e.flags.Changed("store") {
		return
	}
	e.only("BACKEND_TYPE", "redis")
	topology := strings.ToLower(cmp.Or(e.get("REDIS_TYPE"), "single"))
	address := e.get("REDIS_URL")
	if address == "" {
		return
	}
	u := &url.URL{Scheme: "redis", Host: address}
	e.get("REDIS_SOCKET_TYPE")
	if strings.HasPrefix(address, "/") {
		u = &url.URL{Scheme: "unix", Path: address}
	} else if parsed, err := url.Parse(address); err == nil && strings.Contains(address, "://") {
		u = parsed
	}
	user, password, hasUser := strings.Cut(e.get("REDIS_AUTH"), ":")
	if hasUser {
		u.User = url.UserPassword(user, password)
	} else if user != "" {
		u.User = url.UserPassword("", user)
	}
	if e.isOn("REDIS_TLS") {
		query := url.Values{
			"ca":   {e.get("REDIS_TLS_CACERT")},
			"cert": {e.get("REDIS_TLS_CLIENT_CERT")},
			"key":  {e.get("REDIS_TLS_CLIENT_KEY")},
		}
		u.Scheme = "rediss"
		u.RawQuery = query.Encode()
	}
	e.addTopology(u, topology)
	e.set("REDIS_URL", "store", u.String())
}

// addTopology turns u into a URL for Sentinel or Cluster. u.Host is a list of hosts, which for
// Sentinel starts with the primary's name.
func (e *envoyEnvironment) addTopology(u *url.URL, topology string) {
	switch topology {
	case "single":
		return
	case "sentinel":
		primary, hosts, ok := strings.Cut(u.Host, ",")
		u.Host = hosts
		u.Path = "/" + primary
		if !ok {
			e.fail(
				"REDIS_URL",
				errors.New("for Sentinel it must be the primary's name and then hosts, like mymaster,host:26379"),
			)
		}
		query := u.Query()
		user, password, hasUser := strings.Cut(e.get("REDIS_SENTINEL_AUTH"), ":")
		if hasUser {
			query.Set("sentinel_user", user)
			query.Set("sentinel_password", password)
		} else if user != "" {
			query.Set("sentinel_password", user)
		}
		u.RawQuery = query.Encode()
	case "cluster":
	default:
		e.fail("REDIS_TYPE", fmt.Errorf("%s is not single, sentinel or cluster", topology))
	}
	u.Scheme += "+" + topology
}

func (e *envoyEnvironment) readLogging() {
	level := strings.ToLower(e.get("LOG_LEVEL"))
	switch level {
	case "trace":
		level = "debug"
	case "warning":
		level = "warn"
	case "fatal", "panic":
		level = "error"
	}
	e.set("LOG_LEVEL", "log-level", level)
	if strings.EqualFold(e.get("LOG_FORMAT"), "json") {
		e.set("LOG_FORMAT", "json", "true")
	}
}
