package replay

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/text/language"
	"golang.org/x/text/message"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Basis is what a suggestion's target is a share of.
type Basis string

// A caller counts as denied if any of its requests is.
const (
	OfRequests Basis = "requests"
	OfCallers  Basis = "callers"
)

// Wish is what a suggestion is for.
type Wish struct {
	Reading
	// Share is the most that may be denied.
	Share float64
	Of    Basis
	// Per is nil to choose what tells callers apart.
	Per           []string
	Period, Owner string
}

// Suggestion is a policy, and what it would have done to the logs.
type Suggestion struct {
	Policy string   `json:"policy"`
	Per    []string `json:"per"`
	Trial
	Requests int64 `json:"requests"`
	Callers  int64 `json:"callers"`
	Skipped  int64 `json:"skipped"`
	// Others are a tighter and a looser rate.
	Others   []Trial  `json:"others"`
	Warnings []string `json:"warnings"`
}

// Trial is what one rate would have done.
type Trial struct {
	Rate          string `json:"rate"`
	Denied        int64  `json:"denied"`
	DeniedCallers int64  `json:"denied_callers"`
}

// Suggest finds the lowest rate, to two digits, that meets the wish.
func Suggest(ctx context.Context, w Wish, logs []Log) (*Suggestion, error) {
	if _, err := policy.ParseRate("1/" + w.Period); err != nil {
		return nil, fmt.Errorf("--period: %w", err)
	}
	t, err := gather(ctx, w, logs)
	if err != nil {
		return nil, err
	}
	s := &Suggestion{
		Per:      t.callers.per,
		Requests: int64(len(t.times)),
		Callers:  int64(len(t.callers.numbers)),
		Skipped:  t.skipped,
		Others:   []Trial{},
		Warnings: t.warnings,
	}
	try := func(parts int64) Trial {
		trial := Trial{Rate: amount.Decimal{Digits: parts, Decimals: t.decimals}.String() + "/" + w.Period}
		if p, failure := policy.Parse([]byte(t.source(w, trial.Rate))); failure != nil {
			err = cmp.Or(err, fmt.Errorf("no limit meets that: %w", failure))
		} else {
			trial.Denied, trial.DeniedCallers = t.run(&p.Limits[0].Quota.Rule)
		}
		return trial
	}
	meets := func(parts int64) bool {
		trial := try(parts)
		if w.Of == OfCallers {
			return float64(trial.DeniedCallers) <= w.Share*float64(s.Callers)
		}
		return float64(trial.Denied) <= w.Share*float64(s.Requests)
	}
	parts := lowest(meets)
	s.Trial = try(parts)
	if err != nil {
		return nil, err
	}
	for _, other := range []int64{parts / 2, parts * 2} {
		if other > 0 && other <= algorithm.MaxAmount {
			s.Others = append(s.Others, try(other))
		}
	}
	s.Policy = s.preamble(w, t) + t.source(w, s.Rate) + t.ceiling()
	return s, nil
}

// lowest gives an amount that meets the test, even where a higher one may not, as with costs of many sizes.
func lowest(meets func(int64) bool) int64 {
	low := int64(0)
	high := int64(1)
	for !meets(high) {
		low = high
		high = 2 * high
	}
	for high-low > 1 {
		if middle := (low + high) / 2; meets(middle) {
			high = middle
		} else {
			low = middle
		}
	}
	if round := twoDigits(high); meets(round) {
		return round
	}
	return high
}

func twoDigits(n int64) int64 {
	step := int64(1)
	for n > 100*step {
		step *= 10
	}
	return (n + step - 1) / step * step
}

var plainWord = regexp.MustCompile(`^[a-z][a-z0-9_-]*$`)

// inYAML quotes what could be read as anything but that text.
func inYAML(text string) string {
	if plainWord.MatchString(text) && !slices.Contains([]string{"null", "true", "false"}, text) {
		return text
	}
	quoted, _ := json.Marshal(text) // a text always encodes
	return string(quoted)
}

func perInYAML(per []string) string {
	var names []string
	for _, name := range per {
		names = append(names, inYAML(name))
	}
	return "[" + strings.Join(names, ", ") + "]"
}

func (t *traffic) source(w Wish, rate string) string {
	source := "owner: " + inYAML(w.Owner) + "\n"
	if t.decimals > 0 {
		source += fmt.Sprintf("units: {%s: {decimals: %d}}\n", inYAML(t.unit), t.decimals)
	}
	source += fmt.Sprintf("limits:\n  - name: per-caller\n    per: %s\n    rate: %s\n", perInYAML(t.callers.per), rate)
	if t.unit != amount.Requests {
		source += "    unit: " + inYAML(t.unit) + "\n"
	}
	return source
}

func (t *traffic) ceiling() string {
	return fmt.Sprintf(
		"\n  # Twice the busiest second, which had %d requests. Only you know what the service can take, so this one is in shadow.\n"+
			"  - name: total\n    rate: %d/s\n    shadow: true\n",
		t.peak,
		twoDigits(2*t.peak),
	)
}

func (s *Suggestion) preamble(w Wish, t *traffic) string {
	numbers := message.NewPrinter(language.English)
	text := numbers.Sprintf(
		"# Drawn from %d requests by %d callers, from %s to %s,\n# to deny at most %.4g%% of %s. Replayed:\n",
		s.Requests,
		s.Callers,
		time.UnixMicro(t.times[0]).UTC().Format(time.RFC3339),
		time.UnixMicro(t.times[len(t.times)-1]).UTC().Format(time.RFC3339),
		100*w.Share,
		w.Of,
	)
	for i, trial := range append([]Trial{s.Trial}, s.Others...) {
		verb := "denies"
		if i > 0 {
			verb = "would deny"
		}
		text += numbers.Sprintf(
			"#   %s %s %d of the requests (%s), from %d of the callers (%s)\n",
			trial.Rate,
			verb,
			trial.Denied,
			share(trial.Denied, s.Requests),
			trial.DeniedCallers,
			share(trial.DeniedCallers, s.Callers),
		)
	}
	return text
}
