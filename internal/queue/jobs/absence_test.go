package jobs

import (
	"fmt"
	"testing"
	"time"
)

func TestAbsencesGrowWhileABreakerCycles(t *testing.T) {
	now := time.Unix(1e9, 0)
	a := newAbsence(now)
	var got []time.Duration
	for _, worked := range []time.Duration{0, 0, 0, 0, 0, 0, 2 * time.Minute} {
		now = now.Add(worked)
		if a.isDue(now, false) || a.isDue(now.Add(leaveAfter), true) || !a.isDue(now.Add(4*time.Second), true) {
			t.Fatal("it left at the wrong time")
		}
		now = now.Add(4 * time.Second)
		a.begin(now)
		got, now = append(got, a.until.Sub(now)), a.until
	}
	if want := "[0s 10s 20s 40s 1m0s 1m0s 0s]"; fmt.Sprint(got) != want {
		t.Errorf("got %v, want %v", got, want)
	}
}
