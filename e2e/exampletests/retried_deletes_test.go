package exampletests

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/cache"
	"github.com/weirhq/weir/cache/rediscache"
	deletes "github.com/weirhq/weir/examples/retried-deletes"
	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/queue"
	"github.com/weirhq/weir/queue/embedded"
)

func TestAnotherProcessFinishesADelete(t *testing.T) {
	var price atomic.Int64
	redis := testenv.StartRedis(t)
	gate := testenv.Gate(t, redis.Address)
	engine, err := embedded.Open(embedded.Options{Dir: t.TempDir()})
	testenv.NoError(t, err)
	defer engine.Close()
	start := func(address string) (deletes.Durable[int64], func()) {
		shared, err := rediscache.Open(rediscache.Options{URL: "redis://" + address, Timeout: 5 * time.Second})
		testenv.NoError(t, err)
		prices, err := cache.New(cache.Options[int64]{Name: "prices", Shared: shared, TTL: time.Hour, Load: func(context.Context, string) (int64, error) { return price.Load(), nil }})
		testenv.NoError(t, err)
		owed, err := queue.Open(queue.Options{Engine: engine, Name: "deletes", Keep: -1})
		testenv.NoError(t, err)
		return deletes.Durable[int64]{Cache: prices, Owed: owed}, func() { owed.Close(); prices.Close(); shared.Close() }
	}
	writer, endWriter := start(gate.Address())
	reader, endReader := start(redis.Address)
	defer endReader()
	read := func() int64 {
		got, err := reader.Cache.Get(t.Context(), "7")
		testenv.NoError(t, err)
		return got
	}
	read()

	gate.Cut()
	price.Store(1)
	testenv.NoError(t, writer.Delete(t.Context(), "7"))
	endWriter()
	if read() != 0 {
		t.Fatal("the delete got through, so the test shows nothing")
	}
	go func() { _ = reader.Retry(t.Context()) }()
	testenv.Eventually(t, "the new price", func() bool { return read() == 1 })
}
