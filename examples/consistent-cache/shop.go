package main

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/weirhq/weir/cache"
	"github.com/weirhq/weir/cache/rediscache"
)

// shop is one node of an application that reads through the cache, and writes through the outbox.
type shop struct {
	db     *sql.DB
	redis  *rediscache.Store
	stock  *cache.Cache[int64]
	outbox *cache.Outbox
}

// openShop calls afterRead between a load's query and its return.
func openShop(ctx context.Context, db *sql.DB, redisURL string, afterRead func()) (s *shop, err error) {
	s = &shop{db: db}
	s.redis, err = rediscache.Open(rediscache.Options{URL: redisURL, Namespace: "example"})
	if err != nil {
		return nil, err
	}
	// No value expires during a run, so only a delete can correct one.
	s.stock, err = cache.New(cache.Options[int64]{
		Name: "stock", Shared: s.redis, TTL: time.Hour, NegativeTTL: time.Hour,
		Load: func(ctx context.Context, item string) (int64, error) {
			defer afterRead()
			return readStock(ctx, db, item)
		},
	})
	if err != nil {
		s.redis.Close()
		return nil, err
	}
	s.outbox, err = cache.NewOutbox(ctx, db, s.stock, cache.OutboxOptions{Table: "example_outbox"})
	if err != nil {
		s.stock.Close()
		s.redis.Close()
		return nil, err
	}
	return s, nil
}

func (s *shop) close() {
	s.outbox.Close()
	s.stock.Close()
	s.redis.Close()
}

func readStock(ctx context.Context, db *sql.DB, item string) (count int64, err error) {
	err = db.QueryRowContext(ctx, `SELECT count FROM example_stock WHERE item = $1`, item).Scan(&count)
	if errors.Is(err, sql.ErrNoRows) {
		return 0, cache.ErrNotFound
	}
	return count, err
}

// restock adds one to an item, which it creates if need be. commit is the outbox's, unless a crash is being staged.
func (s *shop) restock(ctx context.Context, item string, commit func(context.Context, *sql.Tx, ...string) error) error {
	tx, err := s.db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }() // it does nothing after a commit
	_, err = tx.ExecContext(
		ctx,
		`INSERT INTO example_stock VALUES ($1, 1) ON CONFLICT (item) DO UPDATE SET count = example_stock.count + 1`,
		item,
	)
	if err != nil {
		return err
	}
	return commit(ctx, tx, item)
}
