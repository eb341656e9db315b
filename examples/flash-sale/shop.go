package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"regexp"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/weirhq/weir/queue"
)

const schema = `
CREATE TABLE IF NOT EXISTS sale_stock (item text PRIMARY KEY, units bigint NOT NULL);
CREATE TABLE IF NOT EXISTS sale_orders (key text PRIMARY KEY, buyer text NOT NULL, won boolean NOT NULL)`

const item = "ticket"

var buyerPattern = regexp.MustCompile(`^[\pL\pN]+$`)

type shop struct {
	db     *pgxpool.Pool
	orders *queue.Queue
}

func (s *shop) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /orders", s.order)
	mux.HandleFunc("GET /orders/{id}", s.status)
	return mux
}

// order takes the buyer's name as the body. A real shop would know it from a login.
func (s *shop) order(w http.ResponseWriter, r *http.Request) {
	buyer, err := io.ReadAll(http.MaxBytesReader(w, r.Body, 100))
	if err != nil || !buyerPattern.Match(buyer) {
		http.Error(w, "send a name of up to 100 letters and digits", http.StatusBadRequest)
		return
	}
	// With the item as the key, a buyer who clicks twice has one order.
	id, err := s.orders.EnqueueOnce(r.Context(), string(buyer), item, buyer)
	if err != nil {
		w.Header().Set("Retry-After", "1")
		http.Error(w, "try again", http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Location", "/orders/"+id)
	w.WriteHeader(http.StatusAccepted)
}

func (s *shop) status(w http.ResponseWriter, r *http.Request) {
	switch status, err := s.orders.Status(r.Context(), r.PathValue("id")); {
	case errors.Is(err, queue.ErrNotFound):
		http.NotFound(w, r)
	case err != nil:
		http.Error(w, "try again", http.StatusServiceUnavailable)
	default:
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(
			w,
		).Encode(
			map[string]string{"state": string(status.State), "result": string(status.Answer)},
		) // a caller that has gone needs no answer
	}
}

// place writes a batch in one transaction. An order that is there already keeps its result, and takes no second unit.
func (s *shop) place(ctx context.Context, batch []queue.Job) []queue.Result {
	var keys, buyers []string
	for _, job := range batch {
		keys = append(keys, job.Key)
		buyers = append(buyers, string(job.Body))
	}
	results := make([]queue.Result, len(batch))
	err := pgx.BeginFunc(ctx, s.db, func(tx pgx.Tx) error {
		var units int64
		if err := tx.QueryRow(
			ctx,
			`SELECT units FROM sale_stock WHERE item = $1 FOR UPDATE`,
			item,
		).Scan(
			&units,
		); err != nil {
			return err
		}
		if _, err := tx.Exec(ctx, `
			WITH fresh AS (
				SELECT key, buyer, min(place) AS place FROM unnest($1::text[], $2::text[]) WITH ORDINALITY AS batch (key, buyer, place)
				WHERE NOT EXISTS (SELECT FROM sale_orders WHERE sale_orders.key = batch.key) GROUP BY key, buyer
			), placed AS (
				INSERT INTO sale_orders SELECT key, buyer, row_number() OVER (ORDER BY place) <= $3 FROM fresh RETURNING won
			)
			UPDATE sale_stock SET units = units - (SELECT count(*) FROM placed WHERE won) WHERE item = $4`, keys, buyers, units, item); err != nil {
			return err
		}
		rows, _ := tx.Query(
			ctx,
			`SELECT won FROM unnest($1::text[]) WITH ORDINALITY AS batch (key, place) JOIN sale_orders USING (key) ORDER BY place`,
			keys,
		)
		won, err := pgx.CollectRows(rows, pgx.RowTo[bool]) // it has the query's error too
		for i, hasWon := range won {
			results[i].Answer = []byte(map[bool]string{true: "yours", false: "sold out"}[hasWon])
		}
		return err
	})
	if err != nil {
		return []queue.Result{{Err: err}}
	}
	return results
}
