// Command flash-sale takes orders as fast as they come, and writes them to PostgreSQL
// at 2,000 a second. It makes the tables sale_stock and sale_orders.
//
//	go run ./examples/flash-sale -database postgres://localhost/test
//	curl -i localhost:9000/orders -d alice
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/queue"
	"github.com/weirhq/weir/queue/embedded"
)

func main() {
	database := flag.String("database", "postgres://localhost/postgres", "the `URL` of PostgreSQL")
	dir := flag.String("dir", "sale-data", "the `folder` for the queue")
	address := flag.String("listen", "127.0.0.1:9000", "the `address` to take orders on")
	units := flag.Int("units", 100, "how many are for sale")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", *address)
	if err == nil {
		err = run(ctx, listener, *database, *dir, *units)
	}
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

// run serves the shop on the listener, and writes its orders to the database, until the context
// ends.
func run(ctx context.Context, listener net.Listener, database, dir string, units int) (err error) {
	s := &shop{}
	s.db, err = pgxpool.New(ctx, database)
	if err != nil {
		return err
	}
	defer s.db.Close()
	if err := s.prepare(ctx, units); err != nil {
		return err
	}
	engine, err := embedded.Open(embedded.Options{Dir: dir})
	if err != nil {
		return err
	}
	defer engine.Close()
	s.orders, err = queue.Open(queue.Options{Engine: engine, Name: "orders"})
	if err != nil {
		return err
	}
	defer s.orders.Close()
	// While the database is down, orders wait. Only the breaker's probes use up attempts.
	down, err := breaker.New(breaker.Options{ErrorCount: 3, OpenFor: time.Second, Probes: 1})
	if err != nil {
		return err
	}
	server := &http.Server{Handler: s.routes(), ReadTimeout: 10 * time.Second}
	tasks, ctx := errgroup.WithContext(ctx)
	tasks.Go(func() error { return server.Serve(listener) })
	tasks.Go(func() error {
		options := queue.WorkOptions{
			Rate:        "2000/s",
			Concurrency: 1,
			Breaker:     down,
			Attempts:    1000,
			MaxBackoff:  time.Minute,
		}
		return errors.Join(s.orders.WorkBatches(ctx, options, queue.Batching{Size: 100}, s.place), server.Close())
	})
	if err := tasks.Wait(); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
