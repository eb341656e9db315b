package decision

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

func TestIDSurvivesBeingCopied(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		id := ID{Time: random.Int64N(1 << 55), Node: random.Uint32() & IDMask, Cause: random.Uint64() & IDMask, Serial: random.Uint32() & IDMask}
		for _, form := range []string{"%s", " %s\r\n", "Weir-Decision-Id: %s", `"id": "%s",`} {
			got, err := ParseID(strings.ToUpper(fmt.Sprintf(form, id)))
			testenv.Equal(t, fmt.Sprint(form, err), got, id)
		}
	}
	for _, text := range []string{"", "7", strings.Repeat("0", 31), strings.Repeat("0", 34), strings.Repeat("g", 32)} {
		if _, err := ParseID(text); err == nil {
			t.Errorf("%q was taken", text)
		}
	}
}

func FuzzID(f *testing.F) {
	f.Add(`Weir-Decision-Id: "0663C35EAC4407CE9B365808B7DD7C59",`)
	f.Fuzz(func(t *testing.T, text string) {
		if id, err := ParseID(text); err == nil && !strings.Contains(strings.ToLower(text), id.String()) {
			t.Fatalf("%q is read as %s", text, id)
		}
	})
}
