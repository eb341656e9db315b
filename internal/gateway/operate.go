package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	maxPaths = 1000
	maxIDs   = 100_000
)

// Status is what one node's gateway has done since it started.
type Status struct {
	// SharedCache is none, up or down.
	SharedCache string           `json:"shared_cache"`
	Routes      []RouteStatus    `json:"routes"`
	Upstreams   []UpstreamStatus `json:"upstreams"`
	Forces      []fleet.Force    `json:"forces"`
}

// RouteStatus is a route's.
type RouteStatus struct {
	Name     string `json:"name"`
	Upstream string `json:"upstream"`
	// Answers is by Weir-Source.
	Answers map[string]int64 `json:"answers"`
	// Fallbacks is by Weir-Cause.
	Fallbacks   map[string]int64 `json:"fallbacks,omitempty"`
	HasCache    bool             `json:"has_cache"`
	CachedBytes int64            `json:"cached_bytes"`
	OwedDeletes int              `json:"owed_deletes"`
	// IDs is nil without a filter, and 0 while that passes everything for want of a list.
	IDs *int `json:"ids,omitempty"`
}

// UpstreamStatus is an upstream's.
type UpstreamStatus struct {
	Name string `json:"name"`
	// Breaker is its state, or none.
	Breaker string `json:"breaker"`
	// Limit is the adaptive one, and 0 while there is none.
	Limit    int `json:"limit"`
	InFlight int `json:"in_flight"`
}

// Status asks no one.
func (g *Gateway) Status() Status {
	s := Status{SharedCache: "none"}
	t := g.table.Load()
	if redis := g.redis.Load(); redis != nil {
		s.SharedCache = map[bool]string{true: "up", false: "down"}[redis.Up()]
	}
	g.mu.Lock()
	s.Forces = slices.DeleteFunc(
		append([]fleet.Force{}, g.forces...),
		func(f fleet.Force) bool { return time.Until(f.Expires) <= 0 },
	)
	g.mu.Unlock()
	for _, r := range t.routes {
		status := RouteStatus{
			Name:      r.Name,
			Upstream:  r.origin.Name,
			Answers:   map[string]int64{},
			Fallbacks: r.fallbacks(),
			HasCache:  r.cache != nil,
		}
		for i, source := range sources() {
			status.Answers[string(source)] = r.answers[i].Load()
		}
		if r.cache != nil {
			status.CachedBytes, status.OwedDeletes = r.cache.Bytes(), r.cache.Owed()
		}
		if r.filter != nil {
			status.IDs = new(r.filter.IDs())
		}
		s.Routes = append(s.Routes, status)
	}
	for _, u := range t.upstreams {
		status := UpstreamStatus{Name: u.Name, Breaker: u.breaker.State().String()}
		if u.breaker.State() == breaker.Open && u.breaker.RetryAfter() == 0 {
			status.Breaker = breaker.HalfOpen.String() // as its next call will find it
		}
		if u.Breaker == nil && status.Breaker != breaker.Open.String() {
			status.Breaker = "none"
		}
		if u.limiter != nil {
			status.Limit, status.InFlight = u.limiter.Status()
		}
		s.Upstreams = append(s.Upstreams, status)
	}
	return s
}

// Purge names paths, a route for all of its answers, both, or everything.
type Purge struct {
	Route  string   `json:"route,omitempty"`
	Paths  []string `json:"paths,omitempty"`
	All    bool     `json:"all,omitempty"`
	Reason string   `json:"reason,omitempty"`
}

// NewIDs are for a route's filter.
type NewIDs struct {
	Route string   `json:"route"`
	IDs   []string `json:"ids"`
}

// Receipt answers either.
type Receipt struct {
	Routes []string `json:"routes"`
	// Pending says that Redis has yet to hear of it, and with that the other nodes.
	Pending bool `json:"pending"`
}

func (t *table) cachedRoute(name string) (*route, error) {
	if r := t.route(name); r != nil && r.cache != nil {
		return r, nil
	} else if r != nil {
		return nil, fmt.Errorf("route %q has no cache", name)
	}
	var names []string
	for _, r := range t.routes {
		names = append(names, r.Name)
	}
	return nil, fmt.Errorf("there is no route %.64q; %s", name, yamlfile.Suggest(name, names))
}

// Purge deletes from every node that shares this one's Redis. An error is the caller's, and nothing was deleted.
func (g *Gateway) Purge(ctx context.Context, actor string, p Purge) (Receipt, error) {
	t := g.table.Load()
	receipt := Receipt{Routes: []string{}}
	keys, err := t.plan(p)
	if err != nil {
		return receipt, err
	}
	for _, r := range t.cached {
		paths, ok := keys[r]
		if !ok {
			continue
		}
		receipt.Routes = append(receipt.Routes, r.Name)
		if paths == nil {
			err = r.cache.Clear(ctx)
		} else {
			err = r.cache.Delete(ctx, paths...)
		}
		g.noteJournal(err)
		receipt.Pending = receipt.Pending || err != nil
		g.Events.Emit(slog.LevelInfo, event.CachePurged, slog.String(event.RouteKey, r.Name), slog.String("by", actor),
			slog.String("paths", cmp.Or(strings.Join(paths, " "), "(all)")), slog.String("reason", p.Reason))
	}
	return receipt, nil
}

// plan gives each route's keys, and nil for all of them.
func (t *table) plan(p Purge) (map[*route][]string, error) {
	routes := t.cached
	keys := map[*route][]string{}
	switch {
	case p.All == (p.Route != "" || len(p.Paths) > 0):
		return nil, errors.New("name paths, a route, or both; or else all")
	case len(p.Paths) > maxPaths:
		return nil, fmt.Errorf("there are more than %d paths; purge their route", maxPaths)
	case p.Route != "":
		r, err := t.cachedRoute(p.Route)
		routes = []*route{r}
		if err != nil {
			return nil, err
		}
	}
	for _, r := range routes {
		if len(p.Paths) == 0 {
			keys[r] = nil
		}
	}
	for _, path := range p.Paths {
		if u, err := url.Parse(
			path,
		); !strings.HasPrefix(path, "/") && (err != nil || u.Host == "") || strings.HasSuffix(path, "*") ||
			len(path) > policy.MaxValueSize {
			return nil, fmt.Errorf("%.64q is not one path or URL; to purge many, name their route", path)
		}
		found := false
		for _, r := range routes {
			if _, matches := t.Selector.Segment(r.index, path, ""); matches {
				keys[r] = append(keys[r], policy.PlainPath(path))
				found = true
			}
		}
		if !found {
			return nil, fmt.Errorf("%.200q is on no route with a cache, or not on the one named", path)
		}
	}
	return keys, nil
}

// AddIDs makes every node's filter pass them. An error is the caller's.
func (g *Gateway) AddIDs(ctx context.Context, n NewIDs) (Receipt, error) {
	r, err := g.table.Load().cachedRoute(n.Route)
	switch {
	case err != nil:
		return Receipt{}, err
	case r.filter == nil:
		return Receipt{}, fmt.Errorf("route %q has no valid_ids", n.Route)
	case len(n.IDs) == 0 || len(n.IDs) > maxIDs || slices.Contains(n.IDs, ""):
		return Receipt{}, fmt.Errorf("give from 1 to %d ids, and no empty one", maxIDs)
	}
	return Receipt{[]string{r.Name}, r.filter.Add(ctx, n.IDs...) != nil}, nil
}
