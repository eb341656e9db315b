package hotkeys

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
)

func TestHeavyKeysStandOutOfAMillion(t *testing.T) {
	const perSecond, seconds, table, start = 200_000, 8, 1, 1e15
	var tracker Tracker
	random, samples := rand.New(rand.NewPCG(1, 1)), 0
	for n := range int64(perSecond * seconds) {
		key, dice := random.IntN(1_000_000)+2, random.Float64()
		if dice < 0.3 {
			key = 0
		} else if dice < 0.35 {
			key = 1
		}
		if weight := tracker.Weight(start+n*second/perSecond, uint32(n)); weight > 0 {
			samples++
			tracker.Add(table, fmt.Append(nil, key), 0, weight, key == 0 && n%2 == 0)
		}
	}
	top := tracker.Top(table, start+seconds*second, 10)
	near := func(got, share float64) bool { return math.Abs(got/perSecond-share) < 0.02 }
	if string(top[0].Text) != "0" || string(top[1].Text) != "1" || !near(top[0].PerSecond, 0.3) || !near(top[0].DeniedPerSecond, 0.15) || !near(top[1].PerSecond, 0.05) {
		t.Errorf("got %+v", top)
	}
	if held := len(tracker.tables[table][0]); held > slots || samples > 4*samplesPerSecond*seconds {
		t.Errorf("%d keys are held, from %d samples", held, samples)
	}
	if later := tracker.Top(table, start+seconds*second+2*period, 10); later != nil {
		t.Errorf("once idle, got %+v", later)
	}
}
