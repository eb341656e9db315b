// Package shop keeps stock counts in PostgreSQL, and reads them through a cache that all nodes share
// in Redis. Each write records the cache key to delete in an outbox table, in the same transaction.
// So the cache comes to agree with the database even if a node crashes just after a commit.
package shop

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/weirhq/weir/cache"
	"github.com/weirhq/weir/cache/rediscache"
)

const (
	createStock = `CREATE TABLE IF NOT EXISTS example_stock (item TEXT PRIMARY KEY, count BIGINT NOT NULL)`
	selectCount = `SELECT count FROM example_stock WHERE item = $1`
	addUnit     = `INSERT INTO example_stock VALUES ($1, 1)
		ON CONFLICT (item) DO UPDATE SET count = example_stock.count + 1`
)

// Shop is one node of the application. It is safe for concurrent use.
type Shop struct {
	// Stock has the count of each item. Its Get returns cache.ErrNotFound for an unknown item.
	Stock *cache.Cache[int64]
	// Outbox deletes an item from Stock once a write to the item has been committed.
	Outbox *cache.Outbox

	db    *sql.DB
	redis *rediscache.Store
}

// Open creates the tables example_stock and example_outbox if they are missing, and connects the
// cache to Redis.
func Open(ctx context.Context, db *sql.DB, redisURL string) (*Shop, error) {
	if _, err := db.ExecContext(ctx, createStock); err != nil {
		return nil, err
	}
	redis, err := rediscache.Open(rediscache.Options{URL: redisURL, Namespace: "example"})
	if err != nil {
		return nil, err
	}
	stock, err := cache.New(cache.Options[int64]{
		Name:   "stock",
		Shared: redis,
		// Entries can live this long because every write deletes the entry that it outdates.
		TTL:         time.Hour,
		NegativeTTL: time.Hour,
		Load:        func(ctx context.Context, item string) (int64, error) { return ReadStock(ctx, db, item) },
	})
	if err != nil {
		redis.Close()
		return nil, err
	}
	outbox, err := cache.NewOutbox(ctx, db, stock, cache.OutboxOptions{Table: "example_outbox"})
	if err != nil {
		stock.Close()
		redis.Close()
		return nil, err
	}
	return &Shop{Stock: stock, Outbox: outbox, db: db, redis: redis}, nil
}

// Close stops the outbox and the cache, and disconnects from Redis. It leaves the database open.
func (s *Shop) Close() {
	s.Outbox.Close()
	s.Stock.Close()
	s.redis.Close()
}

// Restock adds one unit to the item in the database, and deletes the item from the cache.
func (s *Shop) Restock(ctx context.Context, item string) error {
	tx, err := s.db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }() // Rollback does nothing after a commit.
	if err := AddUnit(ctx, tx, item); err != nil {
		return err
	}
	return s.Outbox.Commit(ctx, tx, item)
}

// AddUnit adds one unit to the item within the transaction, and creates the item if it is new.
func AddUnit(ctx context.Context, tx *sql.Tx, item string) error {
	_, err := tx.ExecContext(ctx, addUnit, item)
	return err
}

// ReadStock returns the item's count from the database, or cache.ErrNotFound for an unknown item.
func ReadStock(ctx context.Context, db *sql.DB, item string) (int64, error) {
	var count int64
	err := db.QueryRowContext(ctx, selectCount, item).Scan(&count)
	if errors.Is(err, sql.ErrNoRows) {
		return 0, cache.ErrNotFound
	}
	return count, err
}
