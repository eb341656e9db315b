// Command consistent-cache has three nodes write to PostgreSQL and read through a
// cache in Redis, under faults, and then checks that the two agree. shop.go is
// what an application would copy. It makes the tables example_stock and example_outbox.
//
//	go run ./examples/consistent-cache -database postgres://localhost/test -redis localhost:6379
package main

import (
	"context"
	"database/sql"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"

	"github.com/weirhq/weir/cache"
	"github.com/weirhq/weir/internal/base/faultproxy"
	"github.com/weirhq/weir/internal/base/sleep"
)

const nodes, items = 3, 200

func main() {
	database := flag.String("database", "postgres://localhost/postgres", "the `URL` of PostgreSQL")
	redis := flag.String("redis", "localhost:6379", "the `address` of Redis")
	span := flag.Duration("for", 15*time.Second, "how long to write")
	flag.Parse()
	t, err := run(context.Background(), *database, *redis, *span)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf(
		"%d writes and %d reads met %d slow loads, %d crashes after a commit and %d partitions. Every node agrees with the database.\n",
		t.writes.Load(),
		t.reads.Load(),
		t.slowLoads.Load(),
		t.crashes.Load(),
		t.partitions.Load(),
	)
}

type trial struct {
	db                                            *sql.DB
	writes, reads, slowLoads, crashes, partitions atomic.Int64
}

// node reaches Redis through a gate that can cut it off, and gets a new shop after each crash.
type node struct {
	gate *faultproxy.Gate
	shop atomic.Pointer[shop]
}

func anyItem() string { return strconv.Itoa(rand.IntN(items)) }

func run(ctx context.Context, database, redis string, span time.Duration) (t *trial, err error) {
	t = &trial{}
	t.db, err = sql.Open("pgx", database)
	if err != nil {
		return nil, err
	}
	defer t.db.Close()
	t.db.SetMaxIdleConns(32)
	if _, err := t.db.ExecContext(
		ctx,
		`CREATE TABLE IF NOT EXISTS example_stock (item TEXT PRIMARY KEY, count BIGINT NOT NULL)`,
	); err != nil {
		return nil, err
	}
	var all [nodes]node
	for i := range all {
		all[i].gate, err = faultproxy.To(redis)
		if err != nil {
			return nil, err
		}
		defer all[i].gate.Close()
		if err := t.start(ctx, &all[i]); err != nil {
			return nil, err
		}
		defer func() { all[i].shop.Load().close() }()
	}
	busy, stop := context.WithTimeout(ctx, span)
	defer stop()
	var working sync.WaitGroup
	for i := range all {
		for _, work := range []func(context.Context, *node){t.write, t.read, t.read, t.read, t.harm} {
			working.Go(func() {
				for sleep.For(busy, time.Millisecond) == nil {
					work(busy, &all[i])
				}
			})
		}
	}
	working.Wait()
	return t, t.awaitAgreement(ctx, &all)
}

func (t *trial) start(ctx context.Context, n *node) error {
	s, err := openShop(ctx, t.db, "redis://"+n.gate.Address(), func() {
		if rand.IntN(10) == 0 {
			t.slowLoads.Add(1)
			time.Sleep(rand.N(300 * time.Millisecond))
		}
	})
	if err == nil {
		if old := n.shop.Swap(s); old != nil {
			old.close()
		}
	}
	return err
}

func (t *trial) read(ctx context.Context, n *node) {
	if _, err := n.shop.Load().stock.Get(ctx, anyItem()); err == nil || errors.Is(err, cache.ErrNotFound) {
		t.reads.Add(1)
	}
}

func (t *trial) write(ctx context.Context, n *node) {
	if s := n.shop.Load(); s.restock(ctx, anyItem(), s.outbox.Commit) == nil {
		t.writes.Add(1)
	}
	time.Sleep(10 * time.Millisecond)
}

// harm crashes the node between a commit and its delete, and then cuts it off from Redis.
func (t *trial) harm(ctx context.Context, n *node) {
	s := n.shop.Load()
	err := s.restock(ctx, anyItem(), func(ctx context.Context, tx *sql.Tx, keys ...string) error {
		if err := s.outbox.Record(ctx, tx, keys...); err != nil {
			return err
		}
		return tx.Commit()
	})
	if err == nil && t.start(ctx, n) == nil {
		t.crashes.Add(1)
	}
	if sleep.For(ctx, rand.N(2*time.Second)) == nil {
		t.partitions.Add(1)
		n.gate.Cut()
		_ = sleep.For(ctx, rand.N(4*time.Second))
		n.gate.Mend()
		_ = sleep.For(ctx, rand.N(2*time.Second))
	}
}

// awaitAgreement gives the nodes time to reconnect, and the outbox to be swept.
func (t *trial) awaitAgreement(ctx context.Context, all *[nodes]node) (err error) {
	for deadline := time.Now().Add(30 * time.Second); ; time.Sleep(250 * time.Millisecond) {
		err = t.compare(ctx, all)
		if err == nil || time.Now().After(deadline) {
			return err
		}
	}
}

func (t *trial) compare(ctx context.Context, all *[nodes]node) error {
	for number := range items {
		item := strconv.Itoa(number)
		want, err := readStock(ctx, t.db, item)
		for i := range all {
			got, cacheErr := all[i].shop.Load().stock.Get(ctx, item)
			if got != want || !errors.Is(cacheErr, err) {
				return fmt.Errorf(
					"for item %s the database has %d (error: %w), and node %d has %d (error: %w)",
					item,
					want,
					err,
					i,
					got,
					cacheErr,
				)
			}
		}
	}
	return nil
}
