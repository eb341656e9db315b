package policy

import (
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"
)

func TestBuildGivesThePolicyThatParseWould(t *testing.T) {
	for _, text := range []string{"2000/s", "0.2/s", "1/day", "100M/s", "0/s", "1e15/ms", "0.000000001/month"} {
		for _, burst := range []int64{0, 1, 1000, 1e15, 1e15 + 1} {
			parsed, parseErr := Parse(fmt.Appendf(nil, `{baseline: none, limits: [
				{name: a, match: {for: permit}, concurrency: 8, hold: 4s},
				{name: b, match: {for: turn}, rate: %s, algorithm: leaky_bucket, max_wait: 100ms, burst: %d}]}`, text, burst))
			rate, err := NewRate(text)
			var turns *Quota
			if err == nil {
				turns, err = NewLeakyBucketQuota(rate, burst, 100*time.Millisecond)
			}
			// A file may give a burst of zero to a rate of zero, which needs none.
			if (err == nil) != (parseErr == nil) && burst > 0 || err == nil && burst == 0 {
				t.Errorf("%s with a burst of %d: got %v, and from Parse %v", text, burst, err, parseErr)
			}
			if err != nil || parseErr != nil {
				continue
			}
			permits, _ := NewConcurrencyQuota(8, 4*time.Second)
			built, err := Build(
				LimitSpec{Name: "a", Match: map[string]string{"for": "permit"}, Quota: permits},
				LimitSpec{Name: "b", Match: map[string]string{"for": "turn"}, Quota: turns},
			)
			parsed.ownerless = nil
			if err != nil || !reflect.DeepEqual(built, parsed) {
				t.Errorf("%s with a burst of %d: got %+v, %v, want %+v", text, burst, built, err, parsed)
			}
		}
	}
}

func TestBuildRefusesInvalidLimits(t *testing.T) {
	if _, err := NewConcurrencyQuota(-1, time.Second); err == nil {
		t.Error("a negative concurrency was accepted")
	}
	quota, _ := NewConcurrencyQuota(1, time.Second)
	for _, spec := range []LimitSpec{
		{Name: ""},
		{Name: "taken"},
		{Name: BaselineName},
		{Name: strings.Repeat("a", 129)},
		{Name: "a", Match: map[string]string{"path": "/"}},
		{Name: "a", Match: map[string]string{"for": ""}},
	} {
		spec.Quota = quota
		if _, err := Build(LimitSpec{Name: "taken", Quota: quota}, spec); err == nil {
			t.Errorf("%+v was accepted", spec)
		}
	}
}
