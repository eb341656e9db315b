package engine

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	hotKeysListed = 10
	// overloadShown outlasts the time between a node's reports.
	overloadShown = 10 * time.Second
)

// Status is what one node knows of its store, its fleet and its heaviest keys.
type Status struct {
	// StoreError is empty unless the store is known to be down.
	StoreError string `json:"store_error,omitempty"`
	// Overload says why calls were refused of late.
	Overload string `json:"overload,omitempty"`
	// RampLeft is in milliseconds.
	RampLeft int64 `json:"ramp_left_ms"`
	// StoreErrors counts the calls that the store failed, and Degraded the milliseconds of its outages, since the start.
	StoreErrors int64  `json:"store_errors"`
	Degraded    int64  `json:"degraded_ms"`
	Nodes       int    `json:"nodes"`
	Region      string `json:"region,omitempty"`
	// Peers has an empty text for each other region that answers, and else the error.
	Peers map[string]string `json:"peers,omitempty"`
	Keys  []HotKey          `json:"hot_keys"`
	// UnknownUnits counts, since the start, the costs in units that the policy did not know.
	UnknownUnits []UnknownUnit `json:"unknown_units,omitempty"`
	// Evictions counts, since the start, what has given way to a flood of keys.
	Evictions store.Evictions `json:"evictions,omitzero"`
}

// HotKey is one of a limit's heaviest on this node. Amounts are in the limit's unit.
type HotKey struct {
	Limit           string  `json:"limit"`
	Key             string  `json:"key"`
	PerSecond       float64 `json:"per_second"`
	DeniedPerSecond float64 `json:"denied_per_second"`

	// Leased is what this node holds, and MaxError what all nodes together may.
	Leased   float64 `json:"leased,omitempty"`
	MaxError float64 `json:"max_error,omitempty"`

	// For a split limit: this region's share, and what all regions have used of the whole.
	Share       float64 `json:"share,omitempty"`
	GlobalUsed  float64 `json:"global_used,omitempty"`
	GlobalLimit float64 `json:"global_limit,omitempty"`
	GlobalError float64 `json:"global_error,omitempty"`
}

func (e *Engine) sample(c *Call) {
	d := &c.Decision
	if weight := e.hotKeys.Weight(d.ID.Time, c.serial); weight > 0 && !c.Peek {
		for i := range d.Limits {
			if l := &d.Limits[i]; !l.Missing {
				e.hotKeys.Add(l.Limit.Table.ID, l.Key, l.Quota.Slack, weight, !l.Allowed)
			}
		}
	}
}

// Status asks no one.
func (e *Engine) Status() Status {
	s := Status{
		Overload: textOf(e.overload.Lately(overloadShown)),
		RampLeft: e.rampLeft().Milliseconds(),
		Nodes:    e.Nodes(),
		Region:   e.regionName,
		Keys:     []HotKey{},
	}
	s.StoreErrors = e.storeErrors.Load()
	if e.fallback != nil {
		s.Degraded = time.Duration(e.fallback.outage.lasted.Load()).Milliseconds()
	}
	s.UnknownUnits = e.unknownUnits.list()
	s.Evictions = e.evictions.sum()
	if e.shared != nil {
		s.StoreError = textOf(e.shared.Health().Down)
	}
	if e.region != nil {
		s.Peers = map[string]string{}
		for name, err := range e.region.Peers() {
			s.Peers[name] = textOf(err)
		}
	}
	if p, _ := e.Policy(); e.hotKeys != nil {
		for _, l := range p.AllLimits() {
			s.Keys = e.appendHotKeys(s.Keys, p, l)
		}
	}
	return s
}

// Heaviest keeps that many keys, those that are denied most first.
func Heaviest(keys []HotKey, n int) []HotKey {
	slices.SortFunc(keys, func(a, b HotKey) int {
		return cmp.Or(
			cmp.Compare(b.DeniedPerSecond, a.DeniedPerSecond),
			cmp.Compare(b.PerSecond, a.PerSecond),
			strings.Compare(a.Limit, b.Limit),
			strings.Compare(a.Key, b.Key),
		)
	})
	return keys[:min(len(keys), n)]
}

func textOf(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func (e *Engine) appendHotKeys(keys []HotKey, p *policy.Policy, l *policy.Limit) []HotKey {
	inUnits := func(parts int64) float64 { return float64(parts) / math.Pow10(l.Decimals) }
	tenths := func(n float64) float64 { return math.Round(10*n) / 10 }
	for _, hot := range e.hotKeys.Top(l.Table.ID, e.clock(), hotKeysListed) {
		key := HotKey{
			Limit:           l.Name,
			Key:             "(too long to show)",
			PerSecond:       tenths(hot.PerSecond),
			DeniedPerSecond: tenths(hot.DeniedPerSecond),
		}
		if hot.Text != nil {
			key.Key = p.DescribeKey(l, hot.Text)
		}
		name := store.Counter{Table: l.Table.ID, Key: hot.Key}
		if e.leases != nil {
			key.Leased, key.MaxError = inUnits(e.leases.Held(name)), inUnits(hot.Slack)
		}
		if e.region != nil {
			u := e.region.Usage(name)
			key.Share, key.GlobalUsed, key.GlobalLimit, key.GlobalError = u.Share, inUnits(
				u.Used,
			), inUnits(
				u.Limit,
			), inUnits(
				u.Error,
			)
		}
		keys = append(keys, key)
	}
	return keys
}
