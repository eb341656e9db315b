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

// Basis tells whether SuggestOptions.Share is a share of the requests or of the callers.
type Basis string

// These are the two bases. With OfCallers, a caller counts as denied if any of its requests is
// denied.
const (
	OfRequests Basis = "requests"
	OfCallers  Basis = "callers"
)

// SuggestOptions describe the policy that Suggest should look for.
type SuggestOptions struct {
	ReadOptions
	// Share is the largest fraction, from 0 to 1, of the requests or callers that may be denied.
	Share float64
	Of    Basis
	// Per lists the attributes that identify a caller. If it is nil, Suggest picks user, tenant or
	// ip.
	Per []string
	// Period is the period of the suggested rate, such as "min". Owner becomes the policy's owner.
	Period, Owner string
}

// Suggestion is a suggested policy in YAML, with what it would have done to the logs.
type Suggestion struct {
	Policy string   `json:"policy"`
	Per    []string `json:"per"`
	Trial
	Requests int64 `json:"requests"`
	Callers  int64 `json:"callers"`
	Skipped  int64 `json:"skipped"`
	// Others lists what half and twice the suggested rate would have denied, where those rates are
	// valid.
	Others   []Trial  `json:"others"`
	Warnings []string `json:"warnings"`
}

// Trial counts the requests and the callers that one rate would have denied.
type Trial struct {
	Rate          string `json:"rate"`
	Denied        int64  `json:"denied"`
	DeniedCallers int64  `json:"denied_callers"`
}

// Suggest returns a policy with the lowest per-caller rate that denies at most w.Share, rounded up
// to two significant digits. It reads all the logs into memory, and blocks until the search is
// done.
func Suggest(ctx context.Context, w SuggestOptions, logs []Log) (*Suggestion, error) {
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
		p, failure := policy.Parse([]byte(t.policySource(w, trial.Rate)))
		if failure != nil {
			err = cmp.Or(err, fmt.Errorf("no limit meets that: %w", failure))
		} else {
			trial.Denied, trial.DeniedCallers = t.simulate(&p.Limits[0].Quota.Rule)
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
	parts := lowestPassing(meets)
	s.Trial = try(parts)
	if err != nil {
		return nil, err
	}
	for _, other := range []int64{parts / 2, parts * 2} {
		if other > 0 && other <= algorithm.MaxAmount {
			s.Others = append(s.Others, try(other))
		}
	}
	s.Policy = s.preamble(w, t) + t.policySource(w, s.Rate) + t.totalLimitSource()
	return s, nil
}

// lowestPassing searches for the lowest amount for which meets is true, and rounds it up to two
// digits if the rounded amount passes too. The result always passes, even where some higher amounts
// do not, as can happen when costs vary in size.
func lowestPassing(meets func(int64) bool) int64 {
	low := int64(0)
	high := int64(1)
	for !meets(high) {
		low = high
		high *= 2
	}
	for high-low > 1 {
		middle := (low + high) / 2
		if meets(middle) {
			high = middle
		} else {
			low = middle
		}
	}
	if round := roundUpToTwoDigits(high); meets(round) {
		return round
	}
	return high
}

// roundUpToTwoDigits rounds n up to two significant digits.
func roundUpToTwoDigits(n int64) int64 {
	step := int64(1)
	for n > 100*step {
		step *= 10
	}
	return (n + step - 1) / step * step
}

var plainWord = regexp.MustCompile(`^[a-z][a-z0-9_-]*$`)

// quoteYAML returns text as a YAML string, in quotes unless it is a plain word.
func quoteYAML(text string) string {
	if plainWord.MatchString(text) && !slices.Contains([]string{"null", "true", "false"}, text) {
		return text
	}
	quoted, _ := json.Marshal(text) // A string always encodes.
	return string(quoted)
}

func yamlList(per []string) string {
	var names []string
	for _, name := range per {
		names = append(names, quoteYAML(name))
	}
	return "[" + strings.Join(names, ", ") + "]"
}

// policySource returns the YAML of a policy with one per-caller limit at the given rate.
func (t *traffic) policySource(w SuggestOptions, rate string) string {
	source := "owner: " + quoteYAML(w.Owner) + "\n"
	if t.decimals > 0 {
		source += fmt.Sprintf("units: {%s: {decimals: %d}}\n", quoteYAML(t.unit), t.decimals)
	}
	source += fmt.Sprintf("limits:\n  - name: per-caller\n    per: %s\n    rate: %s\n", yamlList(t.callers.per), rate)
	if t.unit != amount.Requests {
		source += "    unit: " + quoteYAML(t.unit) + "\n"
	}
	return source
}

// totalLimitSource returns the YAML of a shadow limit on all traffic, at twice the peak rate.
func (t *traffic) totalLimitSource() string {
	const format = "\n  # Twice the busiest second, which had %d requests. " +
		"Only you know what the service can take, so this one is in shadow.\n" +
		"  - name: total\n    rate: %d/s\n    shadow: true\n"
	return fmt.Sprintf(format, t.peak, roundUpToTwoDigits(2*t.peak))
}

// preamble returns the YAML comment that heads the suggested policy and lists the trials.
func (s *Suggestion) preamble(w SuggestOptions, t *traffic) string {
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
			formatShare(trial.Denied, s.Requests),
			trial.DeniedCallers,
			formatShare(trial.DeniedCallers, s.Callers),
		)
	}
	return text
}
