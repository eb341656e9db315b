// Command consistent-cache serves stock counts from PostgreSQL through a cache in Redis. Run several
// copies, and a write to one shows in the reads of all. The package shop has the cache and its
// outbox, and makes the tables example_stock and example_outbox.
//
//	go run ./examples/consistent-cache -database postgres://localhost/test -redis redis://localhost:6379
//	curl -X POST localhost:9000/stock/tea
//	curl localhost:9000/stock/tea
package main

import (
	"context"
	"database/sql"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/http"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"

	"github.com/weirhq/weir/cache"
	"github.com/weirhq/weir/examples/consistent-cache/shop"
)

func main() {
	database := flag.String("database", "postgres://localhost/postgres", "the `URL` of PostgreSQL")
	redis := flag.String("redis", "redis://localhost:6379", "the `URL` of Redis")
	address := flag.String("listen", "127.0.0.1:9000", "the `address` to serve on")
	flag.Parse()
	log.Fatal(run(context.Background(), *database, *redis, *address))
}

// run serves the shop until the listener fails.
func run(ctx context.Context, database, redis, address string) error {
	db, err := sql.Open("pgx", database)
	if err != nil {
		return err
	}
	defer db.Close()
	s, err := shop.Open(ctx, db, redis)
	if err != nil {
		return err
	}
	defer s.Close()
	server := &http.Server{Addr: address, Handler: routes(s), ReadTimeout: 10 * time.Second}
	return server.ListenAndServe()
}

func routes(s *shop.Shop) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /stock/{item}", func(w http.ResponseWriter, r *http.Request) {
		count, err := s.Stock.Get(r.Context(), r.PathValue("item"))
		switch {
		case errors.Is(err, cache.ErrNotFound):
			http.NotFound(w, r)
		case err != nil:
			fail(w, err)
		default:
			fmt.Fprintln(w, count)
		}
	})
	mux.HandleFunc("POST /stock/{item}", func(w http.ResponseWriter, r *http.Request) {
		if err := s.Restock(r.Context(), r.PathValue("item")); err != nil {
			fail(w, err)
			return
		}
		w.WriteHeader(http.StatusNoContent)
	})
	return mux
}

// fail logs the error, and responds with a 503 that does not reveal it.
func fail(w http.ResponseWriter, err error) {
	log.Print(err)
	http.Error(w, "the shop is unavailable", http.StatusServiceUnavailable)
}
