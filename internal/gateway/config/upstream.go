package config

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/base/tlsconfig"
	"github.com/weirhq/weir/internal/base/yamlfile"
)

const (
	defaultTimeout     = 30 * time.Second
	defaultIdleTimeout = 5 * time.Minute
	defaultWindow      = 10 * time.Second
	defaultOpenFor     = 5 * time.Second
)

// defaultMaxWait returns how long a call waits for the adaptive limit of an upstream with that timeout.
func defaultMaxWait(timeout time.Duration) time.Duration { return min(timeout/2, 5*time.Second) }

// PlainUpstream describes an upstream that has no headers, TLS settings or query.
type PlainUpstream struct {
	Name         string
	Address      string
	Timeout      time.Duration
	PreserveHost bool
	HTTP2        bool
	// HasBreaker asks for a circuit breaker with the default settings.
	HasBreaker bool
}

// NewUpstream returns the settings that a gateway file would give such an upstream. It fails if the
// address or the timeout is invalid.
func NewUpstream(plain PlainUpstream) (*Upstream, error) {
	location, err := url.Parse(plain.Address)
	if err != nil || !isHTTPAddress(location) || plain.Timeout <= 0 {
		return nil, fmt.Errorf("upstream %.64q has an invalid address or timeout", plain.Name)
	}
	u := &Upstream{
		Name:         plain.Name,
		URL:          location,
		Headers:      http.Header{},
		Timeout:      plain.Timeout,
		IdleTimeout:  defaultIdleTimeout,
		PreserveHost: plain.PreserveHost,
		HTTP2:        plain.HTTP2,
		MaxWait:      defaultMaxWait(plain.Timeout),
	}
	if plain.HasBreaker {
		u.Breaker = &breaker.Options{Window: defaultWindow, OpenFor: defaultOpenFor, ProbeTimeout: 2 * u.Timeout}
	}
	u.Settings = u.fingerprint(nil)
	return u, nil
}

// fingerprint returns the value of u.Settings, which a reload compares to detect a change. tlsFiles
// lists the TLS file paths and the server name.
func (u *Upstream) fingerprint(tlsFiles []string) string {
	return fmt.Sprint(u.URL, u.Timeout, u.HTTP2, tlsFiles, u.Breaker, u.MaxWait)
}

func isHTTPAddress(u *url.URL) bool {
	return (u.Scheme == "http" || u.Scheme == "https") && u.Hostname() != "" && u.Fragment == ""
}

func (p *parser) parseUpstream(key, n *node) *Upstream {
	timeout := defaultTimeout
	idleTimeout := defaultIdleTimeout
	servesModels := slices.Contains(p.modelUpstreams, key.Value)
	if servesModels {
		timeout = modelTimeout
		idleTimeout = modelTimeout
	}
	fields := p.Fields(n, "an upstream",
		"url", "timeout", "idle_timeout", "headers", "pass_headers", "preserve_host",
		"http2", "tls", "breaker", "adaptive")
	u := &Upstream{
		Name:         key.Value,
		URL:          &url.URL{},
		ServesModels: servesModels,
		Timeout:      p.timeout(fields["timeout"], "timeout", timeout),
		IdleTimeout:  p.timeout(fields["idle_timeout"], "idle_timeout", idleTimeout),
		PreserveHost: p.Bool(fields["preserve_host"], "preserve_host"),
		HTTP2:        p.Bool(fields["http2"], "http2"),
	}
	if fields["url"] == nil {
		p.Fail(key, "write it like {url: \"http://127.0.0.1:9000\"}", "upstream %.64q has no url", u.Name)
	} else {
		u.URL = p.parseURL(fields["url"])
		if u.URL.User != nil {
			p.Fail(fields["url"], "put credentials in headers", "an upstream's url cannot have a user or a password")
		}
	}
	p.parseQuery(u, fields["url"])
	p.parsePassHeaders(u, fields["pass_headers"])
	u.URL.Path = strings.TrimRight(u.URL.Path, "/")
	u.URL.RawPath = strings.TrimRight(u.URL.RawPath, "/")
	p.parseHeaders(u, fields["headers"])
	files := p.parseTLS(u, fields["tls"])
	u.Breaker = p.parseBreaker(fields["breaker"], u.Timeout)
	// The adaptive limit is off by default for models, whose latency depends more on the length of
	// the output than on the load.
	adaptive := p.section(fields["adaptive"], "adaptive", "max_wait")
	isOnByDefault := fields["adaptive"] == nil && !servesModels
	if adaptive != nil || isOnByDefault {
		u.MaxWait = p.timeout(adaptive["max_wait"], "max_wait", defaultMaxWait(u.Timeout))
	}
	u.Settings = u.fingerprint(files)
	return u
}

// parseURL reads an HTTP or HTTPS URL, and returns an empty URL if it is invalid. Its problems
// never quote the URL, which may hold a secret.
func (p *parser) parseURL(n *node) *url.URL {
	text, ok := p.Text(n, "url")
	u, err := url.Parse(strings.TrimSpace(text))
	if err == nil && u.Port() != "" {
		_, err = strconv.ParseUint(u.Port(), 10, 16)
	}
	if err == nil && isHTTPAddress(u) {
		return u
	}
	if ok {
		p.Fail(
			n,
			"write it like http://127.0.0.1:9000 or https://api.example.com/v1",
			"url is not an http:// or https:// address",
		)
	}
	return &url.URL{}
}

// shortestSecret is the length of the shortest key that responses are searched for. A shorter one
// is likely to be a placeholder, such as a local server accepts.
const shortestSecret = 8

var (
	credentialPattern = regexp.MustCompile(`(?i)auth|key|token|secret|cookie|pass|credential|sign`)
	bareVariable      = regexp.MustCompile(`(^| )\$[A-Za-z_]\w*$`)
)

// connectionHeaders belong to the HTTP transport, so an upstream's configuration cannot set them.
var connectionHeaders = []string{"Connection", "Content-Length", "Transfer-Encoding", "Upgrade", "Te", "Trailer"}

func (p *parser) parseHeaders(u *Upstream, n *node) {
	u.Headers = http.Header{}
	for _, pair := range p.Pairs(n, "headers") {
		name := http.CanonicalHeaderKey(pair.Key.Value)
		value, _ := p.Text(pair.Value, "a header's value")
		value = strings.TrimSpace(value)
		switch {
		case !httpguts.ValidHeaderFieldName(name) || slices.Contains(connectionHeaders, name):
			p.Fail(pair.Key, "remove it, or correct its name", "%.64q is not a header that can be set", pair.Key.Value)
		case !httpguts.ValidHeaderFieldValue(value) || name == "Host" && !httpguts.ValidHostHeader(value):
			p.Fail(
				pair.Value,
				"write it on one line",
				"the value of %s has a character that the header cannot carry",
				name,
			)
		case u.Headers[name] != nil:
			p.Fail(pair.Key, "remove one of them", "%s is given twice", name)
		}
		u.Headers[name] = []string{value}
		if !p.expanded[pair.Value] && bareVariable.MatchString(value) {
			p.Warn(
				pair.Value,
				"write it like ${MODEL_KEY}",
				"the value of %s is sent as it is written, since a variable needs braces",
				name,
			)
		}
		if name != "Host" && (p.expanded[pair.Value] || credentialPattern.MatchString(name)) {
			u.addCredential(value[strings.LastIndexByte(value, ' ')+1:])
		}
	}
}

// addCredential notes that the upstream is called with a key, and adds the key's encodings to
// Secrets.
func (u *Upstream) addCredential(key string) {
	u.HasCredentials = true
	if len(key) < shortestSecret {
		return
	}
	inJSON, _ := json.Marshal(key) // a string always encodes
	spellings := []string{
		key, url.QueryEscape(key), url.PathEscape(key), string(inJSON[1 : len(inJSON)-1]),
		strings.ReplaceAll(key, "/", `\/`), strings.ReplaceAll(key, "+", `\u002B`),
	}
	for _, spelling := range spellings {
		if !slices.Contains(u.Secrets, spelling) {
			u.Secrets = append(u.Secrets, spelling)
		}
	}
}

// plainParameters are the query parameters that are known to hold no key, even if their value comes
// from an environment variable.
var plainParameters = []string{"api-version", "api_version", "version"}

// parseQuery moves the query out of u.URL, which is shown and logged, and records any keys in it as
// secrets.
func (p *parser) parseQuery(u *Upstream, n *node) {
	query, err := url.ParseQuery(u.URL.RawQuery)
	if err != nil {
		p.Fail(n, "write it like ?api-version=2024-10-21, and percent-encode ; and %", "the url's query cannot be read")
	}
	u.URL.RawQuery = ""
	u.URL.ForceQuery = false
	u.Query = query
	for name, values := range query {
		if slices.Contains(plainParameters, name) || !p.expanded[n] && !credentialPattern.MatchString(name) {
			continue
		}
		for _, value := range values {
			u.addCredential(value)
		}
	}
}

func (p *parser) parsePassHeaders(u *Upstream, n *node) {
	if n != nil && !u.ServesModels {
		p.Fail(
			n,
			"remove it: other upstreams get all of a request's headers",
			"pass_headers is for an upstream that a route with llm calls",
		)
	}
	for _, item := range p.Items(n) {
		name, ok := p.Text(item, "a header's name")
		if ok && !httpguts.ValidHeaderFieldName(name) {
			p.Fail(item, "correct its name", "%.64q is not the name of a header", name)
		}
		u.PassHeaders = append(u.PassHeaders, http.CanonicalHeaderKey(name))
	}
}

// parseTLS sets u.TLS, and returns the paths and the server name that it was made from.
func (p *parser) parseTLS(u *Upstream, n *node) (files []string) {
	if n == nil {
		return nil
	}
	fields := p.Fields(n, "tls", "ca", "cert", "key", "server_name")
	ca := p.path(fields["ca"], "ca")
	cert := p.path(fields["cert"], "cert")
	key := p.path(fields["key"], "key")
	config, err := tlsconfig.Client(ca, cert, key)
	switch {
	case err != nil:
		p.Fail(n, "give the paths of PEM files, from this file's folder", "%v", err)
		return nil
	case u.URL.Scheme == "http":
		p.Fail(n, "start the url with https://", "tls is given for an upstream that is not called with it")
	}
	config.ServerName, _ = p.Text(fields["server_name"], "server_name")
	u.TLS = config
	u.HasCredentials = u.HasCredentials || cert != ""
	return []string{ca, cert, key, config.ServerName}
}

func (p *parser) parseBreaker(n *node, timeout time.Duration) *breaker.Options {
	fields := p.section(n, "breaker",
		"error_ratio", "error_count", "slow_ratio", "slow_after", "min_calls", "window", "open_for", "probes")
	if fields == nil {
		return nil
	}
	count := func(key string) int { return p.Int(fields[key], key, 1, 1_000_000, 0) }
	o := &breaker.Options{
		ErrorRatio:   p.percent(fields["error_ratio"], "error_ratio", 0),
		ErrorCount:   count("error_count"),
		SlowRatio:    p.percent(fields["slow_ratio"], "slow_ratio", 0),
		MinCalls:     count("min_calls"),
		Probes:       count("probes"),
		Window:       p.timeout(fields["window"], "window", defaultWindow),
		OpenFor:      p.timeout(fields["open_for"], "open_for", defaultOpenFor),
		ProbeTimeout: 2 * timeout,
	}
	p.parseSlowAfter(o, n, fields, timeout)
	return o
}

func (p *parser) parseSlowAfter(o *breaker.Options, n *node, fields yamlfile.Fields, timeout time.Duration) {
	switch {
	case (fields["slow_ratio"] == nil) != (fields["slow_after"] == nil):
		p.Fail(
			n,
			"write it like slow_ratio: 50%, slow_after: 500ms",
			"slow_ratio and slow_after must be given together",
		)
	case fields["slow_after"] != nil:
		o.SlowAfter = p.timeout(fields["slow_after"], "slow_after", time.Second)
		if o.SlowAfter > timeout {
			p.Warn(
				fields["slow_after"],
				"lower it, or raise the timeout",
				"slow_after is above the upstream's timeout, so no call is slow",
			)
		}
	}
}
