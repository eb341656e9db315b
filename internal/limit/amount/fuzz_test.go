package amount

import (
	"math/big"
	"testing"
)

func FuzzParse(f *testing.F) {
	for _, text := range []string{"12", "0.250", "1e-6", "-0", "9223372036854775807", ".5E+3"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		d, err := Parse(text)
		if err != nil || d.Digits == 0 {
			return
		}
		want, _ := new(big.Rat).SetString(text)
		if got, _ := new(big.Rat).SetString(d.String()); want == nil || got.Cmp(want) != 0 {
			t.Fatalf("%q is read as %s", text, d)
		}
	})
}
