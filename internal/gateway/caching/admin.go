package caching

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/api/gatewayapi"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/gateway/routing"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	// maxPurgePaths is the most paths that one purge may name.
	maxPurgePaths = 1000
	// maxNewIDs is the most ids that one request may add to a filter.
	maxNewIDs = 100_000
)

// Purge deletes entries from every node that shares this node's Redis, and logs that actor did so.
// It may block on Redis. An error means that the request is faulty, and that nothing was deleted.
func (s *Set) Purge(ctx context.Context, actor string, p gatewayapi.Purge) (gatewayapi.Receipt, error) {
	receipt := gatewayapi.Receipt{Routes: []string{}}
	plan, err := s.planPurge(p)
	if err != nil {
		return receipt, err
	}
	for _, c := range s.caches {
		keys, ok := plan[c]
		if !ok {
			continue
		}
		receipt.Routes = append(receipt.Routes, c.route.Name)
		if keys == nil {
			err = c.entries.Clear(ctx)
		} else {
			err = c.entries.Delete(ctx, keys...)
		}
		s.manager.noteDeleteError(err)
		receipt.Pending = receipt.Pending || err != nil
		s.manager.options.Events.Emit(
			slog.LevelInfo,
			event.CachePurged,
			slog.String(event.RouteKey, c.route.Name),
			slog.String("by", actor),
			slog.String("paths", cmp.Or(strings.Join(keys, " "), "(all)")),
			slog.String("reason", p.Reason),
		)
	}
	return receipt, nil
}

// planPurge checks a purge, and returns the keys to delete from each cache. Nil keys stand for the
// whole cache.
func (s *Set) planPurge(p gatewayapi.Purge) (map[*Cache][]string, error) {
	caches := s.caches
	switch {
	case p.All == (p.Route != "" || len(p.Paths) > 0):
		return nil, errors.New("name paths, a route, or both; or else all")
	case len(p.Paths) > maxPurgePaths:
		return nil, fmt.Errorf("there are more than %d paths; purge their route", maxPurgePaths)
	case p.Route != "":
		c, err := s.namedCache(p.Route)
		if err != nil {
			return nil, err
		}
		caches = []*Cache{c}
	}
	plan := map[*Cache][]string{}
	if len(p.Paths) == 0 {
		for _, c := range caches {
			plan[c] = nil
		}
	}
	for _, path := range p.Paths {
		if !isOnePath(path) {
			return nil, fmt.Errorf("%.64q is not one path or URL; to purge many, name their route", path)
		}
		found := false
		for _, c := range caches {
			if _, matches := s.table.File.Selector.Segment(c.route.Index, path, ""); matches {
				plan[c] = append(plan[c], policy.PlainPath(path))
				found = true
			}
		}
		if !found {
			return nil, fmt.Errorf("%.200q is on no route with a cache, or not on the one named", path)
		}
	}
	return plan, nil
}

// isOnePath reports whether text is a path or a URL with a host, and does not end in a wildcard.
func isOnePath(text string) bool {
	if strings.HasSuffix(text, "*") || len(text) > policy.MaxValueSize {
		return false
	}
	u, err := url.Parse(text)
	return strings.HasPrefix(text, "/") || err == nil && u.Host != ""
}

// AddIDs adds ids to a route's filter on every node that shares this node's Redis. It may block on
// Redis. An error means that the request is faulty.
func (s *Set) AddIDs(ctx context.Context, n gatewayapi.NewIDs) (gatewayapi.Receipt, error) {
	c, err := s.namedCache(n.Route)
	switch {
	case err != nil:
		return gatewayapi.Receipt{}, err
	case c.ids == nil:
		return gatewayapi.Receipt{}, fmt.Errorf("route %q has no valid_ids", n.Route)
	case len(n.IDs) == 0 || len(n.IDs) > maxNewIDs || slices.Contains(n.IDs, ""):
		return gatewayapi.Receipt{}, fmt.Errorf("give from 1 to %d ids, and no empty one", maxNewIDs)
	}
	err = c.ids.Add(ctx, n.IDs...)
	return gatewayapi.Receipt{Routes: []string{c.route.Name}, Pending: err != nil}, nil
}

// namedCache returns a route's cache, or an error that tells an operator why there is none.
func (s *Set) namedCache(route string) (*Cache, error) {
	if c := s.Cache(route); c != nil {
		return c, nil
	}
	table := cmp.Or(s.table, &routing.Table{})
	if table.Route(route) != nil {
		return nil, fmt.Errorf("route %q has no cache", route)
	}
	var names []string
	for _, r := range table.Routes {
		names = append(names, r.Name)
	}
	return nil, fmt.Errorf("there is no route %.64q; %s", route, yamlfile.Suggest(route, names))
}
