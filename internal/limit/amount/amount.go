// Package amount represents costs as exact decimal numbers, and converts them to the whole numbers
// that the algorithms count in. Its types are plain values, and only UnmarshalJSON changes one.
package amount

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/weirhq/weir/internal/limit/algorithm"
)

// MaxDecimals is the most decimal places that a unit can have.
const MaxDecimals = 12

// Requests is the name of the unit in which every request has a cost.
const Requests = "requests"

// Decimal is the exact number Digits × 10^-Decimals.
type Decimal struct {
	Digits   int64
	Decimals int
}

// Cost is an amount in a named unit, such as 120 tokens.
type Cost struct {
	Unit   string
	Amount Decimal
	// Rounds makes Cost.In accept an amount that is too fine or too large. Cost.In then rounds up
	// to the unit's smallest part, and caps the result at algorithm.MaxAmount.
	Rounds bool
	// Checked skips the check that the policy knows Unit. Weir sets it on a cost that it added
	// itself, in case a limit counts that unit, and on a cost that it has already checked.
	Checked bool
	// ForBudgets, if it is not nil, takes the place of Amount for limits that are budgets.
	ForBudgets *Decimal
}

// Against returns the cost as a limit with that rule counts it. For a budget, ForBudgets replaces
// the amount.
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

// Parse reads a number that is not negative, such as 12, 0.25 or 1e-6. The text of an error has no
// subject, as in "is negative", so the caller puts the number's name before it.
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

// In returns the amount as a whole number of steps of a unit with that many decimals. It fails if
// the amount is negative, finer than a step, or more than algorithm.MaxAmount steps. As with Parse,
// the text of an error has no subject.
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

// In converts the cost's amount as Decimal.In does, but rounds it first if Rounds is set. An error
// names the unit.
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

// Plus returns the sum of two amounts. It fails if either is negative, or is more than
// algorithm.MaxAmount steps at the finer of the two precisions.
func (d Decimal) Plus(other Decimal) (Decimal, error) {
	decimals := max(d.Decimals, other.Decimals)
	a, errA := d.In(decimals)
	b, errB := other.In(decimals)
	if errA != nil || errB != nil {
		return Decimal{}, errTooLarge
	}
	return Decimal{a + b, decimals}, nil
}

// Float returns the amount as a float64, which may not be exact.
func (d Decimal) Float() float64 {
	if d.Decimals == 0 {
		return float64(d.Digits)
	}
	return float64(d.Digits) / math.Pow10(d.Decimals)
}

// Append appends the amount to b as a JSON number with no trailing zeros, and returns the result.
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

// String returns the amount as Append writes it.
func (d Decimal) String() string { return string(d.Append(nil)) }

// MarshalJSON encodes the amount as a JSON number. It never fails.
func (d Decimal) MarshalJSON() ([]byte, error) { return d.Append(nil), nil }

// UnmarshalJSON decodes a JSON number as Parse does. An error quotes the text.
func (d *Decimal) UnmarshalJSON(text []byte) (err error) {
	*d, err = Parse(string(text))
	if err != nil {
		return fmt.Errorf("%.40s %w", text, err)
	}
	return nil
}
