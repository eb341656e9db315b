package rfc9111

import (
	"net/http"
	"reflect"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/base/binenc"
)

func TestAnAnswerSurvivesEncodingAndNoCutPanics(t *testing.T) {
	header := http.Header{"Cache-Control": {"s-maxage=60", "stale-if-error=5, stale-while-revalidate=7"}, "Vary": {"b, A"}, "Age": {"3"}, "X": {"", "\xff"}}
	a := Rules{}.NewEntry(http.Header{"A": {"1"}}, "alice", http.StatusOK, header, time.Second)
	a.Body = []byte("body\x00")
	encoded := a.Encode()
	if again, err := Decode(encoded); err != nil || !reflect.DeepEqual(again, a) || !again.MatchesVary(http.Header{"A": {"1"}}) || again.MatchesVary(http.Header{"B": {"1"}}) {
		t.Fatalf("got %+v, %v", again, err)
	}
	for size := range 40 {
		if _, err := Decode(encoded[:size]); err == nil {
			t.Errorf("its first %d bytes are accepted", size)
		}
	}
}

func TestAnAnswerStoredWithoutAnOwnerIsSharedOnlyIfPublic(t *testing.T) {
	for control, isShared := range map[string]bool{"max-age=60": false, "public, max-age=60": true} {
		content := binenc.Ints(nil, formatWithoutOwner, http.StatusOK, 0, 0, int64(time.Minute), 0, 0)
		content = binenc.Text(binenc.Text(binenc.Text(content, "body"), ""), "")
		a, err := Decode(binenc.Header(content, http.Header{"Cache-Control": {control}}))
		if err != nil || string(a.Body) != "body" || a.IsFor("bob") != isShared || !a.IsFor("") {
			t.Errorf("%s: got %+v, %v", control, a, err)
		}
	}
}
