package httpcache

import (
	"net/http"
	"reflect"
	"testing"
	"time"
)

func TestAnAnswerSurvivesEncodingAndNoCutPanics(t *testing.T) {
	header := http.Header{"Cache-Control": {"s-maxage=60", "stale-if-error=5, stale-while-revalidate=7"}, "Vary": {"b, A"}, "Age": {"3"}, "X": {"", "\xff"}}
	a := Rules{}.Judge(http.Header{"A": {"1"}}, http.StatusOK, header, time.Second)
	a.Body = []byte("body\x00")
	encoded := a.Encode()
	if again, err := Decode(encoded); err != nil || !reflect.DeepEqual(again, a) || !again.Suits(http.Header{"A": {"1"}}) || again.Suits(http.Header{"B": {"1"}}) {
		t.Fatalf("got %+v, %v", again, err)
	}
	for size := range 40 {
		if _, err := Decode(encoded[:size]); err == nil {
			t.Errorf("its first %d bytes are accepted", size)
		}
	}
}
