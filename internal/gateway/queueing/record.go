package queueing

import (
	"encoding/json"
	"net/url"
	"time"

	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/gateway/routing"
	"github.com/weirhq/weir/internal/limit/pace"
	"github.com/weirhq/weir/internal/queue/jobs"
)

// routeRecord is stored with a route's queue, as the JSON of its label. It holds what a node needs
// to deliver the jobs once the route is gone, and no credential. Nodes of other releases read it,
// so a field may be added, but not changed.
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

// upstreamRecord is the part of a routeRecord that describes the route's upstream.
type upstreamRecord struct {
	Name string `json:"name"`
	// Address is the URL without its query.
	Address      string        `json:"address"`
	Timeout      time.Duration `json:"timeout"`
	PreserveHost bool          `json:"preserve_host"`
	HTTP2        bool          `json:"http2"`
	HasBreaker   bool          `json:"has_breaker"`
	// IsWhole is true if the record is enough to call the upstream. That is so if the upstream has
	// no headers, TLS settings, query or credentials, which are never stored.
	IsWhole bool `json:"is_whole"`
}

func upstreamRecordOf(u *config.Upstream) upstreamRecord {
	address := url.URL{Scheme: u.URL.Scheme, Host: u.URL.Host, Path: u.URL.Path, RawPath: u.URL.RawPath}
	return upstreamRecord{
		Name:         u.Name,
		Address:      address.String(),
		Timeout:      u.Timeout,
		PreserveHost: u.PreserveHost,
		HTTP2:        u.HTTP2,
		HasBreaker:   u.Breaker != nil,
		IsWhole:      len(u.Headers) == 0 && u.TLS == nil && len(u.Query) == 0 && !u.HasCredentials,
	}
}

// settingsOf returns the settings of a route's queue, with the route's record as the label.
func settingsOf(r *routing.Route) jobs.Settings {
	q := r.Queue
	record := routeRecord{
		Match:         r.Match,
		Upstream:      upstreamRecordOf(r.Upstream),
		Rate:          q.Rate,
		Concurrency:   q.Concurrency,
		Attempts:      q.Attempts,
		Backoff:       q.Backoff,
		MaxBackoff:    q.MaxBackoff,
		CallTime:      r.OriginTime,
		MaxDepth:      q.MaxDepth,
		MaxAnswer:     q.MaxAnswer,
		FinalStatuses: q.FinalStatuses,
	}
	label, _ := json.Marshal(record) // These types always encode.
	settings := q.Settings
	settings.Label = string(label)
	settings.Scope = r.Match
	return settings
}

// decodeRouteRecord returns the record in a queue's label, or nil if it has none that can be used.
func decodeRouteRecord(label string) *routeRecord {
	record := &routeRecord{}
	err := json.Unmarshal([]byte(label), record)
	if err != nil || record.Concurrency < 1 || record.Concurrency > jobs.MaxConcurrency {
		return nil
	}
	return record
}

// queueSettings returns the part of the route's queue settings that delivery needs.
func (r *routeRecord) queueSettings() *config.Queue {
	perSecond, _ := pace.CheckRate(r.Rate) // The worker reports a faulty rate.
	return &config.Queue{
		Settings: jobs.Settings{MaxDepth: r.MaxDepth}.WithDefaults(),
		Pace: config.Pace{
			Rate:        r.Rate,
			PerSecond:   perSecond,
			Concurrency: r.Concurrency,
			Attempts:    r.Attempts,
			Backoff:     r.Backoff,
			MaxBackoff:  r.MaxBackoff,
		},
		MaxAnswer:     r.MaxAnswer,
		FinalStatuses: r.FinalStatuses,
	}
}

// settings rebuilds the upstream's settings, with the defaults for all that is not recorded.
func (u upstreamRecord) settings() (*config.Upstream, error) {
	return config.NewUpstream(config.PlainUpstream{
		Name:         u.Name,
		Address:      u.Address,
		Timeout:      u.Timeout,
		PreserveHost: u.PreserveHost,
		HTTP2:        u.HTTP2,
		HasBreaker:   u.HasBreaker,
	})
}
