package algorithm

import "testing"

func TestWhichRulesContinueWhich(t *testing.T) {
	const hour, day = 3600e6, 86400e6
	window := func(kind Kind, period int64) Rule { return Rule{Kind: kind, Limit: 10, Period: period} }
	for name, c := range map[string]struct {
		old, next Rule
		want      bool
	}{
		"a day in a month":             {window(FixedWindow, day), window(FixedWindow, 30*day), true},
		"a month in a day":             {window(FixedWindow, 30*day), window(FixedWindow, day), false},
		"a budget in another window":   {window(FixedWindow, day), window(SlidingLog, day), true},
		"a budget in a bucket":         {window(FixedWindow, day), NewBucket(TokenBucket, 10, day), false},
		"an hour in the same window":   {window(SlidingWindow, hour), window(SlidingWindow, hour), true},
		"an hour in another window":    {window(SlidingWindow, hour), window(FixedWindow, hour), false},
		"a bucket at another rate":     {NewBucket(TokenBucket, 10, hour), NewBucket(TokenBucket, 10, day), true},
		"turns, which are not amounts": {NewBucket(LeakyBucket, 10, hour), NewBucket(LeakyBucket, 10, hour), false},
	} {
		if got := c.next.Continues(&c.old); got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestAClosedBucketSpendsNothing(t *testing.T) {
	rule := NewBucket(TokenBucket, 10, 1e6)
	rule.Limit, rule.Closed = 10, true
	var state State
	if _, _, done := rule.Spend(&state, 1, 1); done || state != (State{}) {
		t.Errorf("it was charged: %v", state)
	}
}
