package embeddedbroker

import (
	"testing"
	"time"

	"github.com/weirhq/weir/internal/testenv"
)

func TestOnlyARealFaultRestartsTheServer(t *testing.T) {
	for _, c := range []struct {
		fault  string
		lasted time.Duration
		want   bool
	}{
		{"", time.Hour, false},
		{"failed to be ready for connections after 1ms: ", 0, false},
		{"failed to be ready for connections after 1ms: startup did not complete", time.Hour, false},
		{"JetStream stream '$G > a' could not be recovered", time.Second, false},
		{"JetStream stream '$G > a' could not be recovered", creationTime, true},
		{"JetStream stream '$G > a' write error: no space left on device", 0, true},
	} {
		testenv.Equal(t, c.fault, needsRestart(c.fault, c.lasted), c.want)
	}
}
