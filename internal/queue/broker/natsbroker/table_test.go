package natsbroker

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weirhq/weir/internal/base/sleep"
)

// distant has a message at every sequence number, 80 ms away.
type distant struct{ jetstream.Stream }

func (distant) GetMsg(ctx context.Context, sequence uint64, _ ...jetstream.GetMsgOpt) (*jetstream.RawStreamMsg, error) {
	return &jetstream.RawStreamMsg{Sequence: sequence}, sleep.For(ctx, 80*time.Millisecond)
}

func TestADistantServerGivesAShortPageInTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var dead table
		dead.handle.Store(new(jetstream.Stream(distant{})))
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		if page, err := dead.Scan(ctx, 7, 500); err != nil || len(page) != 13 || page[12].Revision != 20 {
			t.Fatal(len(page), err)
		}
	})
}
