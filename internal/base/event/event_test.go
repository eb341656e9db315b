package event

import (
	"log/slog"
	"testing"
)

func TestStuckHandlerBlocksNoOneAndDropsAreCounted(t *testing.T) {
	const sent = 3 * sinkCapacity
	release := make(chan struct{})
	var handled, dropped int64
	sink := NewSink(func(e Event) {
		<-release
		if e.Kind == Dropped {
			dropped += e.Details[0].Value.Int64()
		} else {
			handled++
		}
	})
	for range sent {
		sink.Emit(slog.LevelInfo, PolicyLoaded)
	}
	close(release)
	sink.Close()
	if dropped == 0 || handled+dropped != sent {
		t.Errorf("%d handled and %d dropped, of %d", handled, dropped, sent)
	}
}
