// Package config reads and checks the gateway's file.
package config

import (
	"crypto/tls"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/gateway/httpcache"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Config is immutable once parsed.
type Config struct {
	Upstreams []*Upstream
	// Routes are in the order of Selector's matches.
	Routes   []*Route
	Selector *policy.Selector
	// Money has the units in which a call to a model must have a price, if a limit counts them.
	Money    []string
	Warnings yamlfile.Problems

	routesAt *yamlfile.Node
}

// Upstream is a service behind the gateway.
type Upstream struct {
	Name string
	// URL has no query. That is in Query, since it may hold a key.
	URL   *url.URL
	Query url.Values
	// Timeout is the longest that it may be silent before its answer is whole, and IdleTimeout the same in a stream.
	Timeout, IdleTimeout time.Duration
	Headers              http.Header
	PreserveHost, HTTP2  bool
	TLS                  *tls.Config
	// Breaker is nil for none.
	Breaker *breaker.Options
	// MaxWait is how long a call may wait for the adaptive limit, and 0 if there is none.
	MaxWait time.Duration

	// Settings is equal between two loads if nothing above has changed but the headers and the TLS files' content.
	Settings       string
	HasCredentials bool
	// Secrets are the keys in its headers and query, in each spelling that an answer may quote.
	Secrets []string
	// ServesModels says that a route with llm calls it.
	ServesModels bool
	// PassHeaders are those of a caller that it gets beside the usual ones, if it serves models.
	PassHeaders []string
}

// Route is what happens to the requests that it matches.
type Route struct {
	Name string
	// Paths is equal for two routes that match the same ones.
	Paths    string
	Upstream *Upstream
	// Timeout is for the whole ladder, and OriginTime the part of it for the upstream and any wait before it.
	Timeout, OriginTime time.Duration
	Require             []string
	// Cache is nil for none.
	Cache *Cache
	// Queue is nil for none.
	Queue *Queue
	// LLM is nil for a route that meters no tokens.
	LLM *LLM
	// FallsBackOnLimit gives a cached or static answer in place of a 429.
	FallsBackOnLimit bool
	Fallback

	requireAt []*yamlfile.Node
}

// LendsCredentials reports whether any upstream that the route may call adds some.
func (r *Route) LendsCredentials() bool {
	return r.Upstream != nil && r.Upstream.HasCredentials || r.Backup != nil && r.Backup.HasCredentials ||
		slices.ContainsFunc(
			r.LLM.standbys(),
			func(s Standby) bool { return s.Upstream != nil && s.Upstream.HasCredentials },
		)
}

// Fallback is a route's ladder.
type Fallback struct {
	// HidesErrors says that an upstream's 5xx is never passed on.
	HidesErrors bool
	Stale       bool
	Backup      *Upstream
	Static      *Static
	// Message is for the last rung, or empty.
	Message string
}

// Static is a fixed answer.
type Static struct {
	Status            int
	ContentType, Body string
	// ForWrites says that it may answer an unsafe method: it admits a failure, or its route names the method.
	ForWrites bool
}

// Cache is a route's.
type Cache struct {
	httpcache.Rules
	MaxBody, Memory int64
	// IDs is nil for no filter.
	IDs *IDs
}

// IDs says where the ids that exist are listed. It has one of File and URL.
type IDs struct {
	Segment, File, URL string
	Reload             time.Duration
	FalsePositives     float64

	line, column int
}

// Same reports whether both list the same ids in the same way.
func (ids IDs) Same(other IDs) bool {
	ids.line = other.line
	ids.column = other.column
	return ids == other
}

// Reads lists the attributes that the gateway needs a policy to keep.
func (c *Config) Reads() []string {
	names := []string{"priority"}
	for _, r := range c.Routes {
		names = append(names, r.Require...)
		if r.Queue != nil {
			names = append(names, r.Queue.Attributes...)
		}
		if r.LLM != nil {
			names = append(names, r.LLM.Tenant)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}
