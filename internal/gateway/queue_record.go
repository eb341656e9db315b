package gateway

import (
	"encoding/json"
	"fmt"
	"net/url"
	"time"

	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/queue/jobs"
)

// routeRecord is stored with a route's queue, as its label. It has what a node needs to deliver the
// jobs once the route is gone, and no credential. Nodes of other releases read it, so a field may
// be added, but not changed.
type routeRecord struct {
	// Match is equal for two routes that take the same requests.
	Match    string         `json:"match"`
	Upstream upstreamRecord `json:"upstream"`

	Rate          string        `json:"rate"`
	Concurrency   int           `json:"concurrency"`
	Attempts      int           `json:"attempts"`
	Backoff       time.Duration `json:"backoff"`
	MaxBackoff    time.Duration `json:"max_backoff"`
	CallTime      time.Duration `json:"call_time"`
	MaxDepth      int64         `json:"max_depth"`
	MaxAnswer     int64         `json:"max_answer"`
	FinalStatuses []string      `json:"final_statuses"`
}

type upstreamRecord struct {
	Name string `json:"name"`
	// Address is the URL without its query.
	Address      string        `json:"address"`
	Timeout      time.Duration `json:"timeout"`
	PreserveHost bool          `json:"preserve_host"`
	HTTP2        bool          `json:"http2"`
	HasBreaker   bool          `json:"has_breaker"`
	// IsWhole says that the upstream has no headers, TLS settings or query, which are never stored.
	IsWhole bool `json:"is_whole"`
}

func (t *table) matchOf(r *route) string {
	named := func(attribute string) []string { return t.Selector.Named(r.index, attribute) }
	return fmt.Sprintf("%q %q %q", named("method"), named("host"), named("path"))
}

func upstreamRecordOf(u *config.Upstream) upstreamRecord {
	address := url.URL{Scheme: u.URL.Scheme, Host: u.URL.Host, Path: u.URL.Path, RawPath: u.URL.RawPath}
	return upstreamRecord{
		Name: u.Name, Address: address.String(), Timeout: u.Timeout,
		PreserveHost: u.PreserveHost, HTTP2: u.HTTP2, HasBreaker: u.Breaker != nil,
		IsWhole: len(u.Headers) == 0 && u.TLS == nil && len(u.Query) == 0 && !u.HasCredentials,
	}
}

// settingsOf returns those of a route's queue, with the route's record as the label.
func (t *table) settingsOf(r *route) jobs.Settings {
	q := r.Queue
	label, _ := json.Marshal(routeRecord{ // it has only plain values
		Match: r.match, Upstream: upstreamRecordOf(r.Upstream),
		Rate: q.Rate, Concurrency: q.Concurrency, Attempts: q.Attempts, Backoff: q.Backoff, MaxBackoff: q.MaxBackoff,
		CallTime: r.OriginTime, MaxDepth: q.MaxDepth, MaxAnswer: q.MaxAnswer, FinalStatuses: q.FinalStatuses,
	})
	settings := q.Settings
	settings.Label = string(label)
	settings.Scope = r.match
	return settings
}

// decodeRouteRecord returns nil if there is none that can be used.
func decodeRouteRecord(label string) *routeRecord {
	record := &routeRecord{}
	if json.Unmarshal([]byte(label), record) != nil || record.Concurrency < 1 ||
		record.Concurrency > jobs.MaxConcurrency {
		return nil
	}
	return record
}

// queue returns the settings that delivery needs.
func (r *routeRecord) queue() *config.Queue {
	perSecond, _ := jobs.CheckRate(r.Rate) // the worker reports a faulty rate
	return &config.Queue{
		Settings: jobs.Settings{MaxDepth: r.MaxDepth}.WithDefaults(),
		Pace: config.Pace{
			Rate: r.Rate, PerSecond: perSecond, Concurrency: r.Concurrency,
			Attempts: r.Attempts, Backoff: r.Backoff, MaxBackoff: r.MaxBackoff,
		},
		MaxAnswer: r.MaxAnswer, FinalStatuses: r.FinalStatuses,
	}
}

// parse rebuilds the upstream through the file's own parser, which checks it and fills in the defaults.
func (u upstreamRecord) parse() (*config.Upstream, error) {
	const file = "{upstreams: {%q: {url: %q, timeout: %dms, preserve_host: %t, http2: %t, breaker: %t}}, routes: [{upstream: %[1]q}]}"
	config, err := config.Parse(
		"",
		fmt.Appendf(nil, file, u.Name, u.Address, u.Timeout.Milliseconds(), u.PreserveHost, u.HTTP2, u.HasBreaker),
	)
	if err != nil {
		return nil, err
	}
	return config.Upstreams[0], nil
}
