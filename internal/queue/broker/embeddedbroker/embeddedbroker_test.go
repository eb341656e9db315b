package embeddedbroker

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
)

func TestAStreamThatIsBeingCreatedRestartsNothing(t *testing.T) {
	b, err := Open(Options{Dir: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	defer b.Close()
	first := b.server.Load()
	if err := os.MkdirAll(filepath.Join(b.Dir, "jetstream", "$G", "streams", "new"), 0o700); err != nil {
		t.Fatal(err)
	}
	if first.Healthz(&server.HealthzOptions{}).Error == "" {
		t.Fatal("the server does not mind the folder")
	}
	time.Sleep(2500 * time.Millisecond)
	if b.server.Load() != first {
		t.Error("the server was stopped")
	}
}
