package cache_test

import (
	"context"
	"database/sql"
	"fmt"
	"log"
	"time"

	"github.com/weirhq/weir/cache"
	"github.com/weirhq/weir/cache/rediscache"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func Example() {
	ctx, prices := context.Background(), map[string]int{"tea": 3}
	c := must(cache.New(cache.Options[int]{TTL: time.Minute, Load: func(_ context.Context, item string) (int, error) {
		fmt.Println("loading", item)
		if price, ok := prices[item]; ok {
			return price, nil
		}
		return 0, cache.ErrNotFound
	}}))
	defer c.Close()

	fmt.Println(c.Get(ctx, "tea"))
	fmt.Println(c.Get(ctx, "tea"))
	prices["tea"] = 4
	if err := c.Delete(ctx, "tea"); err != nil {
		log.Print(err) // it is tried again
	}
	fmt.Println(c.Get(ctx, "tea"))
	// Output:
	// loading tea
	// 3 <nil>
	// 3 <nil>
	// loading tea
	// 4 <nil>
}

func ExampleShared() {
	redis := must(rediscache.Open(rediscache.Options{URL: "redis://localhost:6379"}))
	defer redis.Close()
	c := must(cache.New(cache.Options[string]{
		Name: "greetings", Shared: redis, TTL: time.Minute,
		Load: func(_ context.Context, name string) (string, error) { return "hello, " + name, nil },
	}))
	defer c.Close()
	fmt.Println(c.Get(context.Background(), "world"))
}

func ExampleFilter() {
	ctx, loaded := context.Background(), make(chan int, 1)
	ids := must(cache.NewFilter(cache.FilterOptions{
		List:   func(_ context.Context, add func(string)) error { add("tea"); return nil },
		OnLoad: func(count int, _ error) { loaded <- count },
	}))
	defer ids.Close()
	fmt.Println(<-loaded, ids.MayHave(ctx, "tea"), ids.MayHave(ctx, "coffee"))
	fmt.Println(ids.Add(ctx, "coffee"), ids.MayHave(ctx, "coffee"))
	// Output:
	// 1 true false
	// <nil> true
}

func ExampleOutbox() {
	ctx, db := context.Background(), must(sql.Open("sqlite", ":memory:"))
	defer db.Close()
	db.SetMaxOpenConns(1) // each would be a database of its own
	must(db.ExecContext(ctx, `CREATE TABLE prices AS SELECT 'tea' AS item, 3 AS price`))
	prices := must(cache.New(cache.Options[int]{Name: "prices", TTL: time.Hour, Load: func(ctx context.Context, item string) (price int, err error) {
		err = db.QueryRowContext(ctx, `SELECT price FROM prices WHERE item = ?`, item).Scan(&price)
		return price, err
	}}))
	defer prices.Close()
	outbox := must(cache.NewOutbox(ctx, db, prices, cache.OutboxOptions{}))
	defer outbox.Close()

	fmt.Println(prices.Get(ctx, "tea"))
	tx := must(db.BeginTx(ctx, nil))
	must(tx.ExecContext(ctx, `UPDATE prices SET price = 4`))
	fmt.Println(outbox.Commit(ctx, tx, "tea"))
	fmt.Println(prices.Get(ctx, "tea"))
	// Output:
	// 3 <nil>
	// <nil>
	// 4 <nil>
}
