package gateway

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/filewatch"
	"github.com/weirhq/weir/internal/cache/redistier"
	"github.com/weirhq/weir/internal/cache/tiers"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/gateway/httpcache"
)

func (g *Gateway) buildCache(r, was *route) error {
	shared, err := g.shared()
	if err != nil {
		return err
	}
	// The colon keeps a route's name from those of Go programs' caches.
	name := "route:" + r.Name
	settings := fmt.Append(
		nil,
		r.Upstream.URL,
		r.Upstream.Query.Encode(),
		r.Upstream.Headers,
		r.Upstream.PreserveHost,
		r.Cache.Public,
	)
	for _, name := range r.Cache.IgnoreHeaders {
		settings = binenc.Text(settings, name)
	}
	r.keyBase = sha256.Sum256(settings)
	r.recent.names.Store(was.recent.names.Load())
	r.cache = was.cache
	if r.cache == nil {
		options := tiers.Options[*httpcache.Answer]{
			Name:     name,
			MaxBytes: r.Cache.Memory,
			Shared:   shared,
			Encode:   (*httpcache.Answer).Encode,
			Decode:   httpcache.Decode,
			Size:     (*httpcache.Answer).Size,
		}
		if g.DataDir != "" && shared != nil {
			options.Journal = filepath.Join(g.DataDir, "owed-deletes", r.Name+".txt")
		}
		r.cache, err = tiers.New(options)
		if err != nil {
			return err
		}
	}
	if ids := r.Cache.IDs; ids != nil && was.filter != nil && ids.Same(was.filter.source) {
		r.filter = was.filter
	} else if ids != nil {
		r.filter = g.newFilter(r.Name, name, *ids, shared)
		if was.filter != nil {
			r.filter.Succeed(context.Background(), was.filter.Filter)
		}
	}
	return nil
}

func (g *Gateway) shared() (tiers.Shared, error) {
	if g.Redis.URL == "" {
		return nil, nil
	}
	if g.redis.Load() == nil {
		options := g.Redis
		options.OnHealth = func(err error) {
			if err != nil {
				g.Events.Failure(event.CacheFailing)(err)
			} else {
				g.Events.Emit(slog.LevelInfo, event.CacheRecovered)
			}
		}
		redis, err := redistier.Open(options)
		if err != nil {
			return nil, err
		}
		g.redis.Store(redis)
	}
	return g.redis.Load(), nil
}

// filter also lists its ids anew when their file changes.
type filter struct {
	*tiers.Filter
	source   config.IDs
	stop     context.CancelFunc
	watching sync.WaitGroup
}

func (g *Gateway) newFilter(route, name string, ids config.IDs, shared tiers.Shared) *filter {
	// The file may be large, so its size and time stand for its content.
	file := filewatch.One(ids.File, func(path string) ([]byte, error) {
		info, err := os.Stat(path)
		if err != nil {
			return nil, err
		}
		return fmt.Append(nil, info.Size(), info.ModTime()), nil
	})
	before, _ := file.Load() // the listing says why
	lastFailure := ""
	f := &filter{source: ids, Filter: tiers.NewFilter(tiers.FilterOptions{
		Name: name, Shared: shared, List: ids.List, FalsePositives: ids.FalsePositives, ReloadEvery: ids.Reload,
		OnLoad: func(count int, err error) {
			if err == nil {
				g.Events.Emit(
					slog.LevelInfo,
					event.IDsLoaded,
					slog.String(event.RouteKey, route),
					slog.Int("ids", count),
				)
			} else if err.Error() != lastFailure {
				g.Events.Emit(
					slog.LevelError,
					event.IDsRejected,
					slog.String(event.RouteKey, route),
					slog.Any("error", err),
				)
			}
			lastFailure = fmt.Sprint(err)
		},
	})}
	var ctx context.Context
	ctx, f.stop = context.WithCancel(context.Background())
	if ids.File != "" {
		f.watching.Go(func() { file.Follow(ctx, before, func([]filewatch.File, error) { f.Reload() }) })
	}
	return f
}

func (f *filter) close() {
	f.stop()
	f.watching.Wait()
	f.Close()
}
