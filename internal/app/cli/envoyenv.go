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

// envoyEnvironment gives flags that are not otherwise set the values of
// envoyproxy/ratelimit's environment variables.
type envoyEnvironment struct {
	flags *pflag.FlagSet
	used  []string
	err   error
}

// ignoredPattern has that product's variables, of which those not used are warned of.
var ignoredPattern = regexp.MustCompile(
	`^((REDIS|MEMCACHE|STATSD|PROMETHEUS|TRACING|RUNTIME|CONFIG_GRPC_XDS|XDS_CLIENT|USE_DOG)_\w+|` +
		`GRPC_(UDS|SERVER_\w+|CLIENT_\w+)|USE_STATSD|USE_PROMETHEUS|DISABLE_STATS|EXTRA_TAGS|STATS_FLUSH_INTERVAL|DEBUG_(HOST|PORT)|EXPIRATION_JITTER_MAX_SECONDS|` +
		`LOCAL_CACHE_SIZE_IN_BYTES|STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT|HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED|FORCE_START_WITHOUT_INITIAL_CONFIG)$`,
)

// readEnvoyEnvironment does nothing unless the node has Envoy files, since names
// such as PORT mean other things elsewhere. It returns the variables that it ignores.
func readEnvoyEnvironment(flags *pflag.FlagSet) (ignored []string, err error) {
	e := &envoyEnvironment{flags: flags}
	root := e.get("RUNTIME_ROOT")
	folder := e.get("RUNTIME_SUBDIRECTORY")
	app := e.get("RUNTIME_APPDIRECTORY")
	if root+folder != "" {
		e.set(
			"RUNTIME_ROOT",
			"envoy-config",
			filepath.Join(cmp.Or(root, "/srv/runtime_data/current"), folder, cmp.Or(app, "config")),
		)
	}
	if flags.Lookup("envoy-config").Value.String() == "" {
		return nil, nil
	}
	e.get("RUNTIME_WATCH_ROOT") // either way of updating is seen
	e.get("RUNTIME_IGNOREDOTFILES")
	e.only("CONFIG_TYPE", "FILE")
	e.copyEach(
		"SHADOW_MODE",
		"envoy-shadow-mode",
		"QUOTA_MODE",
		"envoy-quota-mode",
		"MERGE_DOMAIN_CONFIG",
		"envoy-merge-domains",
		"RESPONSE_DYNAMIC_METADATA",
		"envoy-dynamic-metadata",
		"NEAR_LIMIT_RATIO",
		"envoy-near-limit-ratio",
		"LIMIT_RESPONSE_HEADERS_ENABLED",
		"envoy-response-headers",
		"LIMIT_LIMIT_HEADER",
		"envoy-limit-header",
		"LIMIT_REMAINING_HEADER",
		"envoy-remaining-header",
		"LIMIT_RESET_HEADER",
		"envoy-reset-header",
		"GRPC_MAX_CONNECTION_AGE",
		"grpc-max-connection-age",
		"GRPC_MAX_CONNECTION_AGE_GRACE",
		"grpc-max-connection-grace",
	)
	e.readListeners()
	e.readStore()
	e.readLogging()
	for _, variable := range os.Environ() {
		if name, value, _ := strings.Cut(
			variable,
			"=",
		); value != "" && ignoredPattern.MatchString(name) &&
			!slices.Contains(e.used, name) {
			ignored = append(ignored, name)
		}
	}
	slices.Sort(ignored)
	return ignored, e.err
}

func (e *envoyEnvironment) get(name string) string {
	e.used = append(e.used, name)
	return os.Getenv(name)
}

func (e *envoyEnvironment) fail(name string, err error) {
	if err != nil {
		e.err = errors.Join(e.err, fmt.Errorf("%s: %w", name, err))
	}
}

func (e *envoyEnvironment) set(name, flag, value string) {
	if value != "" && !e.flags.Changed(flag) {
		e.fail(name, e.flags.Set(flag, value))
	}
}

// copyEach takes variables and their flags in turn.
func (e *envoyEnvironment) copyEach(pairs ...string) {
	for pair := range slices.Chunk(pairs, 2) {
		e.set(pair[0], pair[1], e.get(pair[0]))
	}
}

func (e *envoyEnvironment) isOn(name string) bool {
	on, err := strconv.ParseBool(cmp.Or(e.get(name), "false"))
	e.fail(name, err)
	return on
}

// only refuses a setting that, if ignored, would give other answers in silence.
func (e *envoyEnvironment) only(name, supported string) {
	if value := e.get(name); value != "" && !strings.EqualFold(value, supported) {
		e.fail(name, fmt.Errorf("%s is not supported, only %s", value, supported))
	}
}

func (e *envoyEnvironment) readListeners() {
	address := func(prefix, flag, defaultPort string) {
		if host, port := e.get(prefix+"HOST"), e.get(prefix+"PORT"); host+port != "" {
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
		e.get("USE_STATSD")
	}
	if e.isOn("GRPC_SERVER_USE_TLS") {
		e.copyEach("GRPC_SERVER_TLS_CERT", "grpc-tls-cert", "GRPC_SERVER_TLS_KEY", "grpc-tls-key",
			"GRPC_CLIENT_TLS_CACERT", "grpc-tls-client-ca", "GRPC_CLIENT_TLS_SAN", "grpc-tls-client-san")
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
	if user, password, hasUser := strings.Cut(e.get("REDIS_AUTH"), ":"); hasUser {
		u.User = url.UserPassword(user, password)
	} else if user != "" {
		u.User = url.UserPassword("", user)
	}
	if e.isOn("REDIS_TLS") {
		query := url.Values{}
		for option, name := range map[string]string{"ca": "REDIS_TLS_CACERT", "cert": "REDIS_TLS_CLIENT_CERT", "key": "REDIS_TLS_CLIENT_KEY"} {
			query.Set(option, e.get(name))
		}
		u.Scheme, u.RawQuery = "rediss", query.Encode()
	}
	e.addTopology(u, topology)
	e.set("REDIS_URL", "store", u.String())
}

// addTopology reads a list of hosts, which for Sentinel starts with the primary's name.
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
		if user, password, hasUser := strings.Cut(e.get("REDIS_SENTINEL_AUTH"), ":"); hasUser {
			query["sentinel_user"], query["sentinel_password"] = []string{user}, []string{password}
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
	e.set(
		"LOG_LEVEL",
		"log-level",
		cmp.Or(
			map[string]string{"trace": "debug", "warning": "warn", "fatal": "error", "panic": "error"}[level],
			level,
		),
	)
	if strings.EqualFold(e.get("LOG_FORMAT"), "json") {
		e.set("LOG_FORMAT", "json", "true")
	}
}
