package envoy

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir/internal/testenv"
)

const leasedEach = "{name: hot, per: user, rate: 10k/s, accuracy: leased, on_store_failure: closed}"

func TestTheLeasesOfOneReadAreRefilledTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := serve(t, setup{store: newDistant(t), limits: leasedEach})
		// In one of these reads every key becomes busy, and needs its first refill.
		for range 12 {
			var calls []*call
			for n := range 30 {
				calls = append(calls, newCall("policy", fmt.Sprint("user=", n)).within(20*time.Millisecond))
			}
			r.together(calls...)
			admitted := 0
			for _, c := range calls {
				if strings.HasPrefix(c.result(), "OK ") {
					admitted++
				}
			}
			testenv.Equal(t, "admitted", admitted, len(calls))
		}
	})
}
