package region

import (
	"math/rand/v2"
	"testing"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

func TestARepeatedHandoverChargesAllThatIsRefunded(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, limit := range []int64{7, 300, 1000, 999_983, 5_000_000_000} {
		rule := algorithm.NewBucket(algorithm.TokenBucket, limit, 3600*second)
		rule.Limit = limit
		p := &position{charge: store.Charge{Rule: &rule}}
		for range 500 {
			borrowers, lenders := loan{held: whole / 2}, loan{lent: whole / 2, theirRound: 1}
			p.used = 0
			var charged int64
			var last handover
			// The borrower hears only the third answer, and has used more before each ask.
			for range 3 {
				p.used += 1 + random.Int64N(limit/7)
				last = p.handover(borrowers)
				lent, used, ok := p.takeOver(lenders, ask{Held: borrowers.held, Handover: last})
				if !ok {
					t.Fatalf("a limit of %d: %+v was refused", limit, last)
				}
				lenders.lent = lent
				charged += used
			}
			if slack := 4 * limit / whole; charged < last.Used || charged > last.Used+slack {
				t.Fatalf("a limit of %d: the lender charged %d, and the borrower refunds %d", limit, charged, last.Used)
			}
		}
	}
}
