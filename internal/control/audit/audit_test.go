package audit

import (
	"crypto/sha256"
	"fmt"
	"testing"
	"time"
)

func TestHashIsAsDocumentedHoweverDetailsAreSpelled(t *testing.T) {
	want := fmt.Sprintf("%x", sha256.Sum256([]byte(`1:p1:27:10000003:ann4:done0:1:n22:{"a":"\u003cé","b":1}`)))
	for _, details := range []string{`{"a":"<é","b":1}`, `{ "b": 1, "a": "\u003c\u00e9" }`} {
		e := Entry{Seq: 2, Time: time.Unix(1, 0), Actor: "ann", Action: "done", Node: "n", Details: []byte(details)}
		if got := e.Sum("p"); got != want {
			t.Errorf("%s: got %s, want %s", details, got, want)
		}
	}
}
