package shadow

import (
	"fmt"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

func TestOneCallersDifferencesCancelOut(t *testing.T) {
	var g guard
	for _, change := range []struct {
		caller uint64
		denied bool
		to     int64
	}{{1, true, 1}, {1, false, 0}, {1, false, 0}, {2, true, 1}, {1, true, 1}, {1, true, 2}} {
		g.count(change.caller, change.denied, !change.denied)
		testenv.Equal(t, fmt.Sprint(change), g.extra, change.to)
	}
}
