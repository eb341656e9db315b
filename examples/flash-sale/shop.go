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

const (
	insertStock = `INSERT INTO sale_stock VALUES ($1, $2) ON CONFLICT DO NOTHING`
	lockStock   = `SELECT units FROM sale_stock WHERE item = $1 FOR UPDATE`
)

// insertOrders stores the orders that are new. The first $3 of them win, which means that they get
// a unit, and the statement takes those units from the stock.
const insertOrders = `
WITH fresh AS (
	SELECT key, buyer, min(place) AS place
	FROM unnest($1::text[], $2::text[]) WITH ORDINALITY AS batch (key, buyer, place)
	WHERE NOT EXISTS (SELECT FROM sale_orders WHERE sale_orders.key = batch.key) GROUP BY key, buyer
), placed AS (
	INSERT INTO sale_orders SELECT key, buyer, row_number() OVER (ORDER BY place) <= $3 FROM fresh RETURNING won
)
UPDATE sale_stock SET units = units - (SELECT count(*) FROM placed WHERE won) WHERE item = $4`

// selectResults reads whether each order got a unit, in the order of the keys.
const selectResults = `
SELECT won FROM unnest($1::text[]) WITH ORDINALITY AS batch (key, place) JOIN sale_orders USING (key) ORDER BY place`

const item = "ticket"

var buyerPattern = regexp.MustCompile(`^[\pL\pN]+$`)

type shop struct {
	db     *pgxpool.Pool
	orders *queue.Queue
}

// prepare creates the tables, and stocks the item unless an earlier run has done so.
func (s *shop) prepare(ctx context.Context, units int) error {
	if _, err := s.db.Exec(ctx, schema); err != nil {
		return err
	}
	_, err := s.db.Exec(ctx, insertStock, item, units)
	return err
}

func (s *shop) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /orders", s.order)
	mux.HandleFunc("GET /orders/{id}", s.status)
	return mux
}

// order enqueues an order, and responds with a 202 whose Location has the order's status. The body
// is the buyer's name, which a real shop would know from a login.
func (s *shop) order(w http.ResponseWriter, r *http.Request) {
	buyer, err := io.ReadAll(http.MaxBytesReader(w, r.Body, 100))
	if err != nil || !buyerPattern.Match(buyer) {
		http.Error(w, "send a name of up to 100 letters and digits", http.StatusBadRequest)
		return
	}
	// The item is the idempotency key, so a buyer who clicks twice has one order.
	id, err := s.orders.EnqueueOnce(r.Context(), string(buyer), item, buyer)
	if err != nil {
		w.Header().Set("Retry-After", "1")
		http.Error(w, "try again", http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Location", "/orders/"+id)
	w.WriteHeader(http.StatusAccepted)
}

// status responds with the state of an order, and with its result once it has one.
func (s *shop) status(w http.ResponseWriter, r *http.Request) {
	status, err := s.orders.Status(r.Context(), r.PathValue("id"))
	switch {
	case errors.Is(err, queue.ErrNotFound):
		http.NotFound(w, r)
	case err != nil:
		http.Error(w, "try again", http.StatusServiceUnavailable)
	default:
		w.Header().Set("Content-Type", "application/json")
		body := map[string]string{"state": string(status.State), "result": string(status.Answer)}
		_ = json.NewEncoder(w).Encode(body) // A client that has gone needs no response.
	}
}

// place writes a batch of orders in one transaction. An order that is stored already keeps its
// result, and takes no second unit.
func (s *shop) place(ctx context.Context, batch []queue.Job) []queue.Result {
	var keys, buyers []string
	for _, job := range batch {
		keys = append(keys, job.Key)
		buyers = append(buyers, string(job.Body))
	}
	results := make([]queue.Result, len(batch))
	err := pgx.BeginFunc(ctx, s.db, func(tx pgx.Tx) error {
		var units int64
		if err := tx.QueryRow(ctx, lockStock, item).Scan(&units); err != nil {
			return err
		}
		if _, err := tx.Exec(ctx, insertOrders, keys, buyers, units, item); err != nil {
			return err
		}
		rows, _ := tx.Query(ctx, selectResults, keys) // CollectRows returns the query's error.
		won, err := pgx.CollectRows(rows, pgx.RowTo[bool])
		for i, hasWon := range won {
			results[i].Answer = []byte("sold out")
			if hasWon {
				results[i].Answer = []byte("yours")
			}
		}
		return err
	})
	if err != nil {
		return []queue.Result{{Err: err}}
	}
	return results
}
