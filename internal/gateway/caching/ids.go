package caching

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"slices"
	"sync"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/filewatch"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/cache/tiers"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/gateway/rfc9111"
	"github.com/weirhq/weir/internal/gateway/routing"
)

// IDFilter is the fetch stage for the valid_ids setting. It belongs on every route of a table that
// has caches, since a request may also be read as another route's. It is safe for concurrent use.
type IDFilter struct {
	Caches *Set
}

// Fetch returns a 404 for a read of an id that does not exist, and passes any other request to
// next. It first adds a PUT's id to the filters. It may block on Redis.
func (s IDFilter) Fetch(ctx context.Context, r *pipeline.Request, next pipeline.Fetcher) (*http.Response, error) {
	s.Caches.BeforeWrite(ctx, r.In.Method, r.Path)
	isRead := r.In.Method == http.MethodGet || r.In.Method == http.MethodHead
	isRefusedBy := func(route *routing.Route) bool { return s.Caches.lacksID(ctx, route, r.Path) }
	if !isRead || !isRefusedBy(r.Route) && !slices.ContainsFunc(r.OtherRoutes, isRefusedBy) {
		return next.Fetch(ctx, r)
	}
	if c := s.Caches.Cache(r.Route.Name); c != nil {
		c.keyOf(r) // This marks the response as personal, like any other from the route's cache.
	}
	r.Source = routing.FromCache
	header := http.Header{"Content-Type": {httperr.ContentType}, "Cache-Control": {"no-store"}}
	addCacheStatus(header, "hit; detail=filter")
	const body = `{"type":"about:blank","title":"Not Found","status":404}` + "\n"
	return rfc9111.NewResponse(http.StatusNotFound, header, []byte(body)), nil
}

// lacksID reports whether the path names an id on the route, and the route's filter is sure that
// the id does not exist under any of the path's spellings. It may block on Redis.
func (s *Set) lacksID(ctx context.Context, route *routing.Route, path string) bool {
	if route.Cache == nil || route.Cache.IDs == nil {
		return false
	}
	c := s.Cache(route.Name)
	ids := s.idsIn(c, path)
	return ids != nil && !slices.ContainsFunc(ids, func(id string) bool { return c.ids.MayHave(ctx, id) })
}

// idsIn returns the ids that a path names on a cache's route, under each of the path's spellings.
// It returns nil if the route has no filter.
func (s *Set) idsIn(c *Cache, path string) (ids []string) {
	if c.ids == nil {
		return nil
	}
	for _, spelling := range s.spellings(c, path) {
		segment, _ := s.table.File.Selector.Segment(c.route.Index, spelling, c.route.Cache.IDs.Segment)
		id, _ := url.PathUnescape(segment) // A normalized path has no faulty escape.
		if id != "" {
			ids = append(ids, id)
		}
	}
	return ids
}

// addIDsIn adds the ids that a path names to the filters of all routes. It may block on Redis.
func (s *Set) addIDsIn(ctx context.Context, path string) {
	for _, c := range s.caches {
		for _, id := range s.idsIn(c, path) {
			_ = c.ids.Add(ctx, id) // After an error, the filter goes on trying in the background.
		}
	}
}

// idList is the filter of the ids that exist on a route. It reloads them when their file changes.
type idList struct {
	*tiers.Filter
	source   config.IDs
	stop     context.CancelFunc
	watching sync.WaitGroup
}

func newIDList(route string, ids config.IDs, shared tiers.Shared, events *event.Sink) *idList {
	// The file may be large, so its size and modification time stand for its content.
	file := filewatch.SingleFile(ids.File, func(path string) ([]byte, error) {
		info, err := os.Stat(path)
		if err != nil {
			return nil, err
		}
		return fmt.Append(nil, info.Size(), info.ModTime()), nil
	})
	before, _ := file.Load() // The filter reports a file that cannot be read.
	name := slog.String(event.RouteKey, route)
	lastFailure := ""
	logLoad := func(count int, err error) {
		if err == nil {
			events.Emit(slog.LevelInfo, event.IDsLoaded, name, slog.Int("ids", count))
		} else if err.Error() != lastFailure {
			events.Emit(slog.LevelError, event.IDsRejected, name, slog.Any("error", err))
		}
		lastFailure = fmt.Sprint(err)
	}
	ctx, stop := context.WithCancel(context.Background())
	l := &idList{source: ids, stop: stop}
	l.Filter = tiers.NewFilter(tiers.FilterOptions{
		Name:           sharedName(route),
		Shared:         shared,
		List:           ids.List,
		FalsePositives: ids.FalsePositives,
		ReloadEvery:    ids.Reload,
		OnLoad:         logLoad,
	})
	if ids.File != "" {
		l.watching.Go(func() { file.Follow(ctx, before, func([]filewatch.File, error) { l.Reload() }) })
	}
	return l
}

func (l *idList) close() {
	l.stop()
	l.watching.Wait()
	l.Close()
}
