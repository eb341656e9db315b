package exampletests

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/weirhq/weir/cache"
	"github.com/weirhq/weir/examples/consistent-cache/shop"
	"github.com/weirhq/weir/internal/base/faultproxy"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/testenv"
)

func TestAWriteToOneShopShowsInAnother(t *testing.T) {
	database, redis := testenv.StartPostgres(t).NewDatabase(t), testenv.StartRedis(t)
	program := build(t, "consistent-cache")
	writer := serve(t, program, "-database", database, "-redis", redis.URL())
	reader := serve(t, program, "-database", database, "-redis", redis.URL())
	for _, want := range []string{"1\n", "2\n"} {
		reader.send(http.MethodGet, "/stock/tea", "")
		writer.send(http.MethodPost, "/stock/tea", "")
		testenv.Eventually(t, "the new count", func() bool {
			_, count := reader.send(http.MethodGet, "/stock/tea", "")
			return count == want
		})
	}
}

// Three nodes write and read under slow loads, crashes after a commit, and partitions from Redis.
// Both servers crash under them too. No entry expires meanwhile, so only a delete can correct one.
func TestCacheAndDatabaseEndEqual(t *testing.T) {
	postgres, redis := testenv.StartPostgres(t), testenv.StartRedis(t)
	c := startTrial(t, postgres.NewDatabase(t), redis)
	busy, stop := context.WithTimeout(t.Context(), 9*time.Second)
	var working sync.WaitGroup
	defer working.Wait()
	defer stop()
	for i := range c.nodes {
		for _, work := range []func(context.Context, *node){c.write, c.read, c.read, c.read, c.harm} {
			working.Go(func() {
				for sleep.For(busy, time.Millisecond) == nil {
					work(busy, &c.nodes[i])
				}
			})
		}
	}
	testenv.Eventually(t, "the nodes to be at work", func() bool {
		keys, _ := redis.Do(t, "DBSIZE").AsInt64()
		return keys > 50
	})
	time.Sleep(time.Second)
	redis.Restart(t)
	time.Sleep(time.Second)
	postgres.Crash()
	if !postgres.Resume(t) {
		t.Fatal("PostgreSQL did not come back")
	}
	working.Wait()

	// The nodes need time to reconnect, and to sweep the outbox.
	err := c.compare(t.Context())
	for deadline := time.Now().Add(30 * time.Second); err != nil && time.Now().Before(deadline); {
		time.Sleep(250 * time.Millisecond)
		err = c.compare(t.Context())
	}
	testenv.NoError(t, err)
	if c.writes.Load() < 20 || c.reads.Load() < 100 || c.slowLoads.Load() == 0 || c.crashes.Load() == 0 || c.partitions.Load() == 0 {
		t.Errorf("too little happened: %d writes, %d reads, %d slow loads, %d crashes and %d partitions",
			c.writes.Load(), c.reads.Load(), c.slowLoads.Load(), c.crashes.Load(), c.partitions.Load())
	}
}

const items = 200

func anyItem() string { return strconv.Itoa(rand.IntN(items)) }

// trial is three nodes of the shop, and the counts of what they have been through.
type trial struct {
	// The nodes use slowDB, and the final comparison uses db.
	db, slowDB                                    *sql.DB
	nodes                                         [3]node
	writes, reads, slowLoads, crashes, partitions atomic.Int64
}

// node reaches Redis through a gate that can cut it off, and gets a new shop after each crash.
type node struct {
	gate *faultproxy.Proxy
	shop atomic.Pointer[shop.Shop]
}

func startTrial(t *testing.T, database string, redis *testenv.Redis) *trial {
	c := &trial{}
	config := testenv.Must[*pgx.ConnConfig](t)(pgx.ParseConfig(database))
	c.db = stdlib.OpenDB(*config)
	config.Tracer = c
	c.slowDB = stdlib.OpenDB(*config)
	c.slowDB.SetMaxIdleConns(32)
	t.Cleanup(func() { _ = errors.Join(c.db.Close(), c.slowDB.Close()) })
	for i := range c.nodes {
		n := &c.nodes[i]
		n.gate = testenv.Gate(t, redis.Address)
		testenv.NoError(t, c.restart(t.Context(), n))
		t.Cleanup(func() { n.shop.Load().Close() })
	}
	return c
}

type isLoad struct{}

func (c *trial) TraceQueryStart(ctx context.Context, _ *pgx.Conn, query pgx.TraceQueryStartData) context.Context {
	return context.WithValue(ctx, isLoad{}, strings.HasPrefix(query.SQL, "SELECT count FROM example_stock"))
}

// TraceQueryEnd delays one load in ten after it has read its row, so that a write can overtake it.
func (c *trial) TraceQueryEnd(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryEndData) {
	if ctx.Value(isLoad{}) == true && rand.IntN(10) == 0 {
		c.slowLoads.Add(1)
		time.Sleep(rand.N(300 * time.Millisecond))
	}
}

func (c *trial) restart(ctx context.Context, n *node) error {
	s, err := shop.Open(ctx, c.slowDB, "redis://"+n.gate.Address())
	if err != nil {
		return err
	}
	if old := n.shop.Swap(s); old != nil {
		old.Close()
	}
	return nil
}

func (c *trial) read(ctx context.Context, n *node) {
	if _, err := n.shop.Load().Stock.Get(ctx, anyItem()); err == nil || errors.Is(err, cache.ErrNotFound) {
		c.reads.Add(1)
	}
}

func (c *trial) write(ctx context.Context, n *node) {
	if n.shop.Load().Restock(ctx, anyItem()) == nil {
		c.writes.Add(1)
	}
	time.Sleep(10 * time.Millisecond)
}

// harm crashes the node between a commit and its delete, and then cuts it off from Redis.
func (c *trial) harm(ctx context.Context, n *node) {
	if c.restockWithoutDelete(ctx, n.shop.Load(), anyItem()) == nil && c.restart(ctx, n) == nil {
		c.crashes.Add(1)
	}
	if sleep.For(ctx, rand.N(2*time.Second)) == nil {
		c.partitions.Add(1)
		n.gate.Cut()
		_ = sleep.For(ctx, rand.N(4*time.Second))
		n.gate.Heal()
		_ = sleep.For(ctx, rand.N(2*time.Second))
	}
}

// restockWithoutDelete does what Restock does, up to and including the commit.
func (c *trial) restockWithoutDelete(ctx context.Context, s *shop.Shop, item string) error {
	tx, err := c.slowDB.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	if err := shop.AddUnit(ctx, tx, item); err != nil {
		return err
	}
	if err := s.Outbox.Record(ctx, tx, item); err != nil {
		return err
	}
	return tx.Commit()
}

// compare returns an error for the first item on which a node and the database disagree.
func (c *trial) compare(ctx context.Context) error {
	for number := range items {
		item := strconv.Itoa(number)
		want, err := shop.ReadStock(ctx, c.db, item)
		for i := range c.nodes {
			got, cacheErr := c.nodes[i].shop.Load().Stock.Get(ctx, item)
			if got != want || !errors.Is(cacheErr, err) {
				return fmt.Errorf("for item %s the database has %d (error: %w), and node %d has %d (error: %w)", item, want, err, i, got, cacheErr)
			}
		}
	}
	return nil
}
