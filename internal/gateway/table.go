package gateway

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"slices"

	"github.com/weirhq/weir/fallback"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/cache/tiers"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/gateway/httpcache"
	"github.com/weirhq/weir/internal/llm"
)

// table is one load of the file, and never changes.
type table struct {
	*config.Config
	upstreams []*upstream
	routes    []*route
	// cached and queued have the routes with either, and identifies says that any route needs to know its caller.
	cached, queued []*route
	identifies     bool
	// hasBroker says that there may be jobs, if only of a route that is gone.
	hasBroker bool
	// readsMethodInBody says that a _method in a POST's body could lead to another route.
	readsMethodInBody bool
}

type route struct {
	*config.Route
	*tally
	index          int
	origin, backup *upstream
	ladder         *fallback.Ladder
	// match is equal for two routes that take the same requests.
	match string
	// tokenizer, queued, cache and filter may be nil.
	tokenizer *llm.Tokenizer
	queued    *queued
	cache     *tiers.Cache[*httpcache.Answer]
	filter    *filter
	// keyBase has the settings under which a stored answer was right.
	keyBase [sha256.Size]byte
	recent  recentHeaders
}

func (t *table) route(name string) *route {
	if i := slices.IndexFunc(t.routes, func(r *route) bool { return r.Name == name }); i >= 0 {
		return t.routes[i]
	}
	return nil
}

func (t *table) upstream(config *config.Upstream) *upstream {
	if i := slices.IndexFunc(
		t.upstreams,
		func(u *upstream) bool { return config != nil && u.Name == config.Name },
	); i >= 0 {
		return t.upstreams[i]
	}
	return nil
}

// build gives what it has made, even with an error.
func (g *Gateway) build(file *config.Config, old *table) (*table, error) {
	t := &table{Config: file, identifies: slices.ContainsFunc(file.Routes, func(r *config.Route) bool {
		return r.Require != nil || r.LLM != nil || r.Queue != nil && r.Queue.Attributes != nil
	})}
	t.readsMethodInBody = file.Selector.SinglesOutOtherMethods()
	for _, c := range file.Upstreams {
		u, err := newUpstream(c, old.upstream(c), g.Events, &g.Watchers)
		if err != nil {
			return t, err
		}
		t.upstreams = append(t.upstreams, u)
	}
	for i, c := range file.Routes {
		was := cmp.Or(old.route(c.Name), &route{tally: &tally{name: c.Name, events: g.Events}})
		r := &route{Route: c, tally: was.tally, index: i, origin: t.upstream(c.Upstream), backup: t.upstream(c.Backup)}
		r.match = t.matchOf(r)
		if c.LLM != nil {
			r.backup, r.tokenizer = nil, g.tokenizer() // its backup is among its standbys
		}
		var err error
		r.ladder, err = fallback.New(fallback.Options{Timeout: c.Timeout})
		if err == nil && c.Cache != nil {
			t.cached, err = append(t.cached, r), g.buildCache(r, was)
		}
		if err == nil && c.Queue != nil {
			t.queued = append(t.queued, r)
			r.queued, err = g.openQueue(t, r)
		}
		t.routes = append(t.routes, r)
		if err != nil {
			return t, fmt.Errorf("route %q: %w", c.Name, err)
		}
	}
	for _, r := range t.cached {
		r.cache.Resize(r.Cache.Memory)
	}
	if g.Queues.MayHoldJobs {
		// No route needs the broker if this fails, so the file still loads.
		if err := g.openBroker(); err != nil {
			g.Events.Emit(slog.LevelError, event.QueueWarning, slog.Any("error", err))
		}
	}
	t.hasBroker = g.broker != nil
	return t, nil
}

// retire closes what one table has and the other does not. Queues stay open, for the jobs that they have.
func (g *Gateway) retire(t, kept *table) {
	for _, r := range t.routes {
		heir := cmp.Or(kept.route(r.Name), &route{})
		if r.cache != nil && r.cache != heir.cache {
			r.cache.Close()
		}
		if r.filter != nil && r.filter != heir.filter {
			r.filter.close()
		}
		if r.tally != heir.tally {
			r.endEpisode(0)
		}
	}
	for _, u := range t.upstreams {
		if heir := kept.upstream(u.Upstream); heir == nil || heir.transport != u.transport {
			u.transport.CloseIdleConnections()
		}
	}
}
