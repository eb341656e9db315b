package rfc9111

import (
	"net/http"
	"reflect"
	"testing"
	"time"
)

func FuzzHeaders(f *testing.F) {
	f.Add("s-maxage=60, stale-if-error=5, stale-while-revalidate=7", "b, A", "3", "Sun, 01 Feb 2026 21:30:00 GMT")
	f.Fuzz(func(t *testing.T, control, vary, age, expires string) {
		header := http.Header{"Cache-Control": {control}, "Vary": {vary}, "Age": {age}, "Expires": {expires}}
		ParseRequestDirectives(header)
		a := Rules{TTL: time.Minute}.NewEntry(header, "alice", http.StatusOK, header, 0)
		if a == nil {
			return
		}
		again, err := Decode(a.Encode())
		if fresh, keep := (Rules{}).Times(a); err != nil || !again.MatchesVary(header) || fresh < 0 || fresh > maxLifetime || keep <= 0 {
			t.Fatalf("got %+v, %v, for %v and %v", again, err, fresh, keep)
		}
	})
}

func FuzzStoredAnswer(f *testing.F) {
	f.Add((&Entry{Status: http.StatusOK, Header: http.Header{"A": {"1"}}, Body: []byte("body"), vary: []string{"A"}}).Encode())
	f.Fuzz(func(t *testing.T, content []byte) {
		if a, err := Decode(content); err == nil {
			if again, err := Decode(a.Encode()); err != nil || !reflect.DeepEqual(a, again) {
				t.Fatalf("%+v came back as %+v: %v", a, again, err)
			}
		}
	})
}
