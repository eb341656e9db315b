package upstream

import (
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"
)

// choppy gives its text in reads of random sizes.
type choppy struct {
	io.Reader
	random *rand.Rand
}

func (c choppy) Read(into []byte) (int, error) {
	return c.Reader.Read(into[:min(len(into), 1+c.random.IntN(12))])
}

func TestRedactionDoesNotDependOnHowABodyIsCut(t *testing.T) {
	const secret = "abababcabab"
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		var text strings.Builder
		for range random.IntN(12) {
			text.WriteString([]string{secret, "ab", "abab", "c", " "}[random.IntN(5)])
		}
		response := &http.Response{StatusCode: http.StatusOK, ContentLength: -1, Body: io.NopCloser(choppy{strings.NewReader(text.String()), random})}
		if err := redact(response, []string{secret}); err != nil {
			t.Fatal(err)
		}
		got, err := io.ReadAll(choppy{response.Body, random})
		if want := strings.ReplaceAll(text.String(), secret, HiddenMark); err != nil || string(got) != want {
			t.Fatalf("%q gave %q and %v, not %q", text.String(), got, err, want)
		}
	}
}
