package amount

import (
	"math/big"
	"math/rand/v2"
	"strings"
	"testing"
)

func TestParse(t *testing.T) {
	for text, want := range map[string]string{
		"12": "12", "0.250": "0.25", "1e-6": "0.000001", "1.5E3": "1500", "-0": "0", "0e999999999999": "0", ".5": "0.5",
		"-1": "is negative", "1e19": "is too large", "99999999999999999999": "is too large", "1e99999999999": "is too large",
		"1e-13": "is finer than any unit", "1e-99999999999": "is finer than any unit",
		"": "is not a number", "1,5": "is not a number", "NaN": "is not a number", "1e": "is not a number", "0x10": "is not a number",
	} {
		d, err := Parse(text)
		got := d.String()
		if err != nil {
			got = err.Error()
		}
		if got != want {
			t.Errorf("Parse(%q) gives %q, want %q", text, got, want)
		}
	}
}

func TestInIsExactOrRefuses(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	power := func(n int) *big.Int { return new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(n)), nil) }
	for range 20_000 {
		d, decimals := Decimal{random.Int64() >> random.IntN(64), random.IntN(MaxDecimals + 1)}, random.IntN(MaxDecimals+1)
		want := new(big.Rat).SetFrac(new(big.Int).Mul(big.NewInt(d.Digits), power(decimals)), power(d.Decimals))
		fits := want.IsInt() && want.Num().Cmp(power(15)) <= 0
		got, err := d.In(decimals)
		if (err == nil) != fits || fits && got != want.Num().Int64() {
			t.Fatalf("%+v in %d decimals gives %d, %v; exactly it is %s", d, decimals, got, err, want)
		}
		if again, err := Parse(d.String()); err != nil || again.String() != d.String() {
			t.Fatalf("%s reads back as %s, %v", d, again, err)
		}
	}
}

func TestACostThatRoundsAlwaysFits(t *testing.T) {
	for d, want := range map[Decimal]int64{{0, 9}: 0, {1, 9}: 1, {1000, 9}: 1, {1001, 9}: 2, {25, 1}: 2_500_000, {1e18, 0}: 1e15} {
		if got, err := (Cost{Amount: d, Rounds: true}).In(6); got != want || err != nil {
			t.Errorf("%s: got %d, %v, want %d", d, got, err, want)
		}
	}
}

func TestCostErrorsNameTheUnit(t *testing.T) {
	_, err := Cost{Unit: "usd", Amount: Decimal{1, 7}}.In(6)
	if want := `"usd" is finer than its unit, which counts in steps of 0.000001`; err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got %v, want %s", err, want)
	}
}
