package main

import (
	"fmt"
	"os"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/weirhq/weir/queue"
)

// e2e/exampletests runs this test on a database of its own, and also runs the program under load.
func TestARedeliveredOrderKeepsItsResult(t *testing.T) {
	database := os.Getenv("WEIR_TEST_POSTGRES")
	if database == "" {
		t.Skip("set WEIR_TEST_POSTGRES to the URL of an empty database")
	}
	db, err := pgxpool.New(t.Context(), database)
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	s := &shop{db: db}
	if err := s.prepare(t.Context(), 2); err != nil {
		t.Fatal(err)
	}
	for _, step := range []struct {
		buyers []string
		want   string
	}{
		{[]string{"ann", "ann"}, "[yours yours]: 1 orders, 1 won, 1 left"},
		{[]string{"ann"}, "[yours]: 1 orders, 1 won, 1 left"},
		{[]string{"bob", "cy"}, "[yours sold out]: 3 orders, 2 won, 0 left"},
		{[]string{"ann", "ann", "cy"}, "[yours yours sold out]: 3 orders, 2 won, 0 left"},
	} {
		var batch []queue.Job
		for _, buyer := range step.buyers {
			batch = append(batch, queue.Job{Key: buyer, Body: []byte(buyer)})
		}
		var answers []string
		for _, result := range s.place(t.Context(), batch) {
			answers = append(answers, string(result.Answer))
		}
		var orders, won, left int
		err := db.QueryRow(t.Context(), `SELECT count(*), count(*) FILTER (WHERE won), (SELECT units FROM sale_stock) FROM sale_orders`).Scan(&orders, &won, &left)
		if got := fmt.Sprintf("%v: %d orders, %d won, %d left", answers, orders, won, left); err != nil || got != step.want {
			t.Errorf("%v: got %s, %v; want %s", step.buyers, got, err, step.want)
		}
	}
}
