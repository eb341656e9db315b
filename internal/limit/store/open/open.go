// Package open chooses a store by its address.
package open

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/weirhq/weir/internal/base/journal"
	"github.com/weirhq/weir/internal/base/redisconn"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/limit/store/redis"
)

// Options are those of all stores. Each uses the ones that concern it.
type Options struct {
	// Address is "memory" (or empty), or a Redis URL.
	Address   string
	Namespace string
	Timeout   time.Duration
	MaxKeys   int
	// DataDir is where memory keeps its snapshot, and Redis its copy of the budgets, if anywhere.
	DataDir     string
	OnSaveError func(error)
	// SaveGate, if set, holds back all saves until it is opened.
	SaveGate  *journal.Gate
	OnWarning func(string)
}

// Store opens the store that the options name.
func Store(o Options) (store.Store, error) {
	if o.Timeout < 0 || o.MaxKeys < 0 {
		return nil, errors.New("the store timeout and the cap on keys cannot be negative")
	}
	switch {
	case o.Address == "" || o.Address == "memory":
		options := memory.Options{MaxKeys: o.MaxKeys, OnSaveError: o.OnSaveError, SaveGate: o.SaveGate}
		if o.DataDir != "" {
			if err := os.MkdirAll(o.DataDir, 0o700); err != nil {
				return nil, fmt.Errorf("create the data dir: %w", err)
			}
			options.Snapshot = filepath.Join(o.DataDir, "counters.snapshot")
		}
		return memory.Open(options)
	case redisconn.IsURL(o.Address):
		return redis.Open(redis.Options{
			URL: o.Address, Namespace: o.Namespace, Timeout: o.Timeout, MaxKeys: o.MaxKeys,
			DataDir: o.DataDir, OnSaveError: o.OnSaveError, SaveGate: o.SaveGate, OnWarning: o.OnWarning,
		})
	}
	return nil, errors.New(
		"the store must be memory, or a URL that starts with redis://, redis+sentinel://, redis+cluster://, their rediss forms or unix://",
	)
}
