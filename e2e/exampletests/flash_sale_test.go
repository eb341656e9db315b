package exampletests

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/weirhq/weir/internal/testenv"
)

func TestEveryBuyerHasOneOrderAndNothingIsOversold(t *testing.T) {
	const buyers, units = 1000, 300
	postgres := testenv.StartPostgres(t)
	database := postgres.NewDatabase(t)
	shop := serve(t, build(t, "flash-sale"), "-database", database, "-dir", t.TempDir(), "-units", fmt.Sprint(units))
	locations := make([]string, buyers)
	order := func(from, to int) {
		var buying sync.WaitGroup
		for first := range 10 {
			buying.Go(func() {
				for i := from + first; i < to; i += 10 {
					locations[i], _ = shop.send(http.MethodPost, "/orders", fmt.Sprint("buyer", i))
					if again, answer := shop.send(http.MethodPost, "/orders", fmt.Sprint("buyer", i)); again != locations[i] || again == "" {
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
		testenv.Eventually(t, "an order", func() bool {
			_, answer = shop.send(http.MethodGet, location, "")
			return strings.Contains(answer, "done")
		})
		winners += strings.Count(answer, "yours")
	}
	db, err := pgxpool.New(t.Context(), database)
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	var orders, won, left int
	err = db.QueryRow(t.Context(), `SELECT count(*), count(*) FILTER (WHERE won), (SELECT units FROM sale_stock) FROM sale_orders`).Scan(&orders, &won, &left)
	if err != nil || orders != buyers || won != units || winners != units || left != 0 {
		t.Errorf("%d orders, %d won, %d were told so, and %d units are left: %v", orders, won, winners, left, err)
	}
	testenv.Equal(t, "the exit code after an interrupt", shop.Stop(os.Interrupt), 0)
}
