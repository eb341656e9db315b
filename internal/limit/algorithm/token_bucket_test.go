package algorithm

import (
	"math/rand/v2"
	"testing"
)

// spendBothWays charges the cost as a store does, and holds Spend to the result if Spend says that it is done.
func spendBothWays(t *testing.T, rule *Rule, c *Counter, now, cost int64) (receipt Receipt, done bool) {
	t.Helper()
	before, fast := c.State, c.State
	remaining, reset, done := rule.Spend(&fast, now, cost)
	rule.Advance(c, now)
	if !done && fast != before && fast != c.State {
		t.Fatalf("%+v at %d did not spend %d, and yet changed %v to %v", *rule, now, cost, before, fast)
	}
	wait := rule.Wait(c, now, cost)
	if wait == 0 {
		_, receipt = rule.Take(c, now, cost, 0)
	}
	wantRemaining, wantReset := rule.Report(c, now)
	if done && (wait != 0 || fast != c.State || remaining != wantRemaining || reset != wantReset) {
		t.Fatalf("%+v at %d spent %d from %v\ngot  %v, %d left, reset in %d\nwant %v, %d left, reset in %d, wait %d",
			*rule, now, cost, before, fast, remaining, reset, c.State, wantRemaining, wantReset, wait)
	}
	return receipt, done
}

// upTo returns a number from 1 to most. Every order of magnitude is as likely, and the ends are more so.
func upTo(random *rand.Rand, most int64) int64 {
	most = max(most, 1)
	if random.IntN(8) == 0 {
		return max(most-random.Int64N(2), 1)
	}
	return 1 + random.Int64N(1<<random.IntN(63))%most
}

func randomBucket(random *rand.Rand) *Rule {
	rule := NewBucket(TokenBucket, upTo(random, MaxAmount), upTo(random, horizon))
	rule.Limit = upTo(random, MaxAmount)
	if random.IntN(16) == 0 {
		rule.Spare = random.Int64N(rule.Den)
	}
	return &rule
}

func TestSpendAgreesWithTheOtherOperations(t *testing.T) {
	const buckets, steps = 10_000, 30
	random := rand.New(rand.NewPCG(1, 1))
	spent := 0
	for range buckets {
		rule, now := randomBucket(random), 1_900_000_000_000_000+upTo(random, 1e9)
		var c Counter
		for range steps {
			remaining, reset := rule.Report(&Counter{}, now)
			if c.State[expires] > now {
				remaining, reset = rule.Report(&c, now)
			}
			costs := []int64{0, 1, remaining, remaining + 1, upTo(random, remaining), upTo(random, MaxAmount)}
			// These costs take about all of the word that Spend computes in.
			for _, word := range []int64{1 << 61, 1 << 62} {
				costs = append(costs, min((word-1)/rule.Den, MaxAmount))
			}
			cost := costs[random.IntN(len(costs))]
			receipt, done := spendBothWays(t, rule, &c, now, cost)
			if done {
				spent++
			}
			switch random.IntN(16) {
			case 0:
				rule = randomBucket(random)
			case 1:
				rule.Refund(&c, now, upTo(random, cost), 0, receipt)
			case 2:
				rule.Take(&c, now, upTo(random, MaxAmount), 0)
			case 3:
				now -= upTo(random, 1e6)
			case 4, 5, 6, 7:
				now += upTo(random, min(reset+1, horizon/steps))
			}
		}
	}
	if spent < buckets*steps/20 {
		t.Errorf("Spend did only %d of %d charges", spent, buckets*steps)
	}
}

func TestSpendDoesNotOverflowOnTwoVastCosts(t *testing.T) {
	rule := NewBucket(TokenBucket, 2_000_000_011, 3600e6)
	rule.Limit = 2_000_000_011
	var c Counter
	for now := range int64(2) {
		spendBothWays(t, &rule, &c, 1+now, 1<<62/rule.Den)
	}
}
