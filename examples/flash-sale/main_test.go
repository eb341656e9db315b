package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/queue"
)

func TestEveryBuyerHasOneOrderAndNothingIsOversold(t *testing.T) {
	const buyers, units = 1000, 300
	postgres := testenv.StartPostgres(t)
	database, dir := postgres.NewDatabase(t), t.TempDir()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() { ended <- run(ctx, listener, database, dir, units) }()
	defer func() {
		stop()
		if <-ended != nil {
			t.Error("the shop has failed")
		}
	}()
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 20}}
	send := func(method, path, body string) (location, answer string) {
		request, _ := http.NewRequestWithContext(t.Context(), method, "http://"+listener.Addr().String()+path, strings.NewReader(body))
		response, err := client.Do(request)
		if err != nil {
			return "", err.Error()
		}
		defer response.Body.Close()
		content, _ := io.ReadAll(response.Body)
		return response.Header.Get("Location"), string(content)
	}
	locations := make([]string, buyers)
	order := func(from, to int) {
		var buying sync.WaitGroup
		for first := range 10 {
			buying.Go(func() {
				for i := from + first; i < to; i += 10 {
					locations[i], _ = send(http.MethodPost, "/orders", fmt.Sprint("buyer", i))
					if again, answer := send(http.MethodPost, "/orders", fmt.Sprint("buyer", i)); again != locations[i] || again == "" {
						t.Errorf("a second click gave %q %s", again, answer)
					}
				}
			})
		}
		buying.Wait()
	}
	order(0, 200)
	postgres.Crash()
	order(200, buyers)
	if !postgres.Resume(t) {
		t.Fatal("PostgreSQL did not come back")
	}

	winners := 0
	for _, location := range locations {
		var answer string
		testenv.Eventually(t, "an order", func() bool { _, answer = send(http.MethodGet, location, ""); return strings.Contains(answer, "done") })
		winners += strings.Count(answer, "yours")
	}
	db, err := pgxpool.New(t.Context(), database)
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	repeat := queue.Job{Body: []byte("buyer")}
	_ = db.QueryRow(t.Context(), `SELECT key FROM sale_orders WHERE won`).Scan(&repeat.Key)
	if results := (&shop{db: db}).place(t.Context(), []queue.Job{repeat, repeat}); len(results) != 2 || string(results[1].Answer) != "yours" {
		t.Errorf("a second delivery gave %v", results)
	}
	var orders, won, left int
	err = db.QueryRow(t.Context(), `SELECT count(*), count(*) FILTER (WHERE won), (SELECT units FROM sale_stock) FROM sale_orders`).Scan(&orders, &won, &left)
	if err != nil || orders != buyers || won != units || winners != units || left != 0 {
		t.Errorf("%d orders, %d won, %d were told so, and %d units are left: %v", orders, won, winners, left, err)
	}
}
