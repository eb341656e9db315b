package event

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestFailedSavesAreLoggedOnceAndShownUntilTheyEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var logged []Kind
		saves := &Saves{Events: NewSink(func(e Event) { logged = append(logged, e.Kind) })}
		for range 2 {
			for range 60 {
				saves.Failure(SnapshotFailed)(errors.New("full"))
				time.Sleep(time.Second)
				if got := saves.Problem(); got != "full" {
					t.Fatalf("between two failures the problem is %q", got)
				}
			}
			time.Sleep(savesQuietFor)
			saves.Failure(SnapshotFailed)(nil)
			if got := saves.Problem(); got != "" {
				t.Errorf("after the failures the problem is %q", got)
			}
		}
		saves.Events.Close()
		if want := []Kind{SnapshotFailed, SaveRecovered, SnapshotFailed, SaveRecovered}; !slices.Equal(logged, want) {
			t.Errorf("logged %v, want %v", logged, want)
		}
	})
}
