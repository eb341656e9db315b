package advice

import (
	"fmt"
	"testing"

	"github.com/weirhq/weir/internal/control/refusal"
)

func TestEveryHintHasAdvice(t *testing.T) {
	for code := range refusal.CodeCount {
		if hasAdvice := Add("text", refusal.Hint{Code: code}) != "text"; hasAdvice != (code != 0) {
			t.Errorf("code %d: has advice is %v", code, hasAdvice)
		}
	}
}

func TestAdviceGoesInsideAWrappedError(t *testing.T) {
	err := fmt.Errorf("line 2: %w; sorry", refusal.Invalid.New("it is not a backup").With(refusal.NotABackup))
	if got, want := Describe(err), "line 2: it is not a backup that `weir backup` wrote; sorry"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
