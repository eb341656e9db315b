// Package amount holds costs as exact decimals.
package amount

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/weirhq/weir/internal/limit/algorithm"
)

// MaxDecimals is the finest that a unit can be.
const MaxDecimals = 12

// Requests is the unit that every request carries.
const Requests = "requests"

// Decimal is Digits × 10^-Decimals.
type Decimal struct {
	Digits   int64
	Decimals int
}

// Cost is an amount of a unit.
type Cost struct {
	Unit   string
	Amount Decimal
	// Rounds makes any amount fit its unit: it goes up to a whole step, and down to the largest cost.
	Rounds bool
	// Checked says that the unit is not to be held against the policy's: Weir itself named it,
	// in case a limit counts it, or has already looked at it.
	Checked bool
	// ForBudgets, if it is not nil, takes the place of Amount for limits that are budgets.
	ForBudgets *Decimal
}

// Against returns the cost as a limit with that rule counts it.
func (c Cost) Against(rule *algorithm.Rule) Cost {
	if c.ForBudgets != nil && rule.IsBudget() {
		c.Amount = *c.ForBudgets
	}
	return c
}

var (
	errNotNumber = errors.New("is not a number")
	errNegative  = errors.New("is negative")
	errTooLarge  = errors.New("is too large")
	errTooFine   = errors.New("is finer than any unit")
)

// Parse reads a number that is not negative, such as 12, 0.25 or 1e-6. Its
// errors read as the end of a sentence about the number.
func Parse(text string) (Decimal, error) {
	mantissa, negative := strings.CutPrefix(text, "-")
	exponent := 0
	if i := strings.IndexAny(mantissa, "eE"); i >= 0 {
		// For an exponent that is out of range, ParseInt returns the largest one of the same sign.
		e, err := strconv.ParseInt(mantissa[i+1:], 10, 32)
		if errors.Is(err, strconv.ErrSyntax) {
			return Decimal{}, errNotNumber
		}
		mantissa = mantissa[:i]
		exponent = int(e)
	}
	whole, fraction, _ := strings.Cut(mantissa, ".")
	digits := whole + fraction
	if digits == "" || strings.ContainsFunc(digits, func(r rune) bool { return r < '0' || r > '9' }) {
		return Decimal{}, errNotNumber
	}
	significant := strings.TrimRight(digits, "0")
	decimals := len(fraction) - exponent - (len(digits) - len(significant))
	n, err := strconv.ParseInt(significant, 10, 64)
	switch {
	case significant == "":
		return Decimal{}, nil
	case negative:
		return Decimal{}, errNegative
	case decimals > MaxDecimals:
		return Decimal{}, errTooFine
	case err != nil:
		return Decimal{}, errTooLarge
	}
	for ; decimals < 0; decimals++ {
		if n > math.MaxInt64/10 {
			return Decimal{}, errTooLarge
		}
		n *= 10
	}
	return Decimal{n, decimals}, nil
}

// In gives the amount as a whole number of a unit's smallest part. Its errors
// read like those of Parse.
func (d Decimal) In(decimals int) (int64, error) {
	n := d.Digits
	if n <= 0 {
		if n < 0 {
			return 0, errNegative
		}
		return 0, nil
	}
	for have := d.Decimals; have > decimals; have-- {
		if n%10 != 0 {
			return 0, fmt.Errorf("is finer than its unit, which counts in steps of %s", Decimal{1, decimals})
		}
		n /= 10
	}
	for have := d.Decimals; have < decimals && n <= algorithm.MaxAmount; have++ {
		n *= 10
	}
	if n > algorithm.MaxAmount {
		return 0, fmt.Errorf("%w: the most is %s", errTooLarge, Decimal{algorithm.MaxAmount, decimals})
	}
	return n, nil
}

// In is Decimal.In with an error that names the cost.
func (c Cost) In(decimals int) (int64, error) {
	d := c.Amount
	for ; c.Rounds && d.Decimals > decimals; d.Decimals-- {
		d.Digits = d.Digits/10 + min(d.Digits%10, 1)
	}
	n, err := d.In(decimals)
	if c.Rounds && errors.Is(err, errTooLarge) {
		return algorithm.MaxAmount, nil
	}
	if err != nil {
		return 0, fmt.Errorf("the cost in %.64q %w", c.Unit, err)
	}
	return n, nil
}

// Plus adds two amounts that are not negative.
func (d Decimal) Plus(other Decimal) (Decimal, error) {
	decimals := max(d.Decimals, other.Decimals)
	a, errA := d.In(decimals)
	b, errB := other.In(decimals)
	if errA != nil || errB != nil {
		return Decimal{}, errTooLarge
	}
	return Decimal{a + b, decimals}, nil
}

// Float is the nearest float64.
func (d Decimal) Float() float64 {
	if d.Decimals == 0 {
		return float64(d.Digits)
	}
	return float64(d.Digits) / math.Pow10(d.Decimals)
}

// Append writes the amount as a JSON number, with no needless zeros.
func (d Decimal) Append(b []byte) []byte {
	for d.Decimals > 0 && d.Digits%10 == 0 {
		d = Decimal{d.Digits / 10, d.Decimals - 1}
	}
	if d.Decimals == 0 {
		return strconv.AppendInt(b, d.Digits, 10)
	}
	if d.Decimals < 0 || d.Decimals > MaxDecimals || d.Digits < 0 {
		return fmt.Appendf(b, "%de%d", d.Digits, -d.Decimals)
	}
	step := int64(math.Pow10(d.Decimals))
	return fmt.Appendf(b, "%d.%0*d", d.Digits/step, d.Decimals, d.Digits%step)
}

func (d Decimal) String() string { return string(d.Append(nil)) }

// MarshalJSON writes a number.
func (d Decimal) MarshalJSON() ([]byte, error) { return d.Append(nil), nil }

// UnmarshalJSON reads a number.
func (d *Decimal) UnmarshalJSON(text []byte) (err error) {
	*d, err = Parse(string(text))
	if err != nil {
		return fmt.Errorf("%.40s %w", text, err)
	}
	return nil
}
