package algorithm

import (
	"math/big"
	"math/rand/v2"
	"testing"
)

func TestPartsNeverExceedTheirShare(t *testing.T) {
	random := rand.New(rand.NewPCG(4, 4))
	upTo := func(most int64) int64 { return 1 + random.Int64N(max(most>>random.IntN(40), 1)) }
	for range 20_000 {
		rule := NewBucket(TokenBucket, upTo(MaxAmount), 1000+upTo(366*86_400e6))
		rule.Limit, rule.Spare = upTo(MaxAmount), random.Int64N(rule.Den)
		of := upTo(1e12)
		n := 1 + random.Int64N(of)
		part, share := rule.Part(n, of), big.NewRat(n, of)
		burst := func(r *Rule) *big.Rat { return new(big.Rat).Add(big.NewRat(r.Limit, 1), big.NewRat(r.Spare, r.Den)) }
		wantRate, wantBurst := new(big.Rat).Mul(big.NewRat(rule.Num, rule.Den), share), new(big.Rat).Mul(burst(&rule), share)
		lostBurst, _ := new(big.Rat).Sub(wantBurst, burst(&part)).Float64()
		keptRate, _ := new(big.Rat).Quo(big.NewRat(part.Num, part.Den), wantRate).Float64()
		if !part.IsValid() || lostBurst < 0 || lostBurst >= 2 || keptRate > 1 || keptRate < 0.999 && part.Num > 1000 {
			t.Fatalf("%d/%d of %+v is %+v", n, of, rule, part)
		}
	}
}
