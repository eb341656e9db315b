package queueing

import (
	"net/http"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/testenv"
)

func TestRetryAfterIsSecondsOrADate(t *testing.T) {
	for text, want := range map[string]time.Duration{"": 0, "soon": 0, "-1": 0, "NaN": 0, "1.5": 1500 * time.Millisecond, "Thu, 01 Jan 2015 00:01:00 GMT": time.Minute} {
		testenv.EqualText(t, text, retryAfter(http.Header{"Retry-After": {text}, "Date": {"Thu, 01 Jan 2015 00:00:00 GMT"}}), want)
	}
}
