package replay

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/limit/policy"
)

func TestComparisonSaysWhoGainsAndLoses(t *testing.T) {
	old, _ := policy.Parse([]byte("{baseline: none, limits: [{name: by-team, per: team, rate: 3/day}]}"))
	const hostile = "<script>alert(1)</script>"
	log := "time,tenant,team\n" + strings.Repeat("1,"+hostile+",\n", 3) + strings.Repeat("9000,calm,big\n", 5)
	report := replay(t, `{name: "<b>", per: tenant, rate: 1/day, overrides: [{match: {tenant: calm}, rate: 9/day}]}`, Options{Against: old}, log)
	c := report.Against
	if got := fmt.Sprintln(report.Denied, c.Denied, c.NewlyDenied, c.NewlyAdmitted, c.ByKey, len(c.Changes)); got != `2 2 2 2 [{<b> tenant="`+hostile+`" 2 0} {by-team team=big 0 2}] 2`+"\n" {
		t.Error(got)
	}
	var page strings.Builder
	if err := report.WriteHTML(&page, Names{Policy: hostile, Against: "old", Logs: []string{"-"}}); err != nil {
		t.Fatal(err)
	}
	if found := regexp.MustCompile(`<script|<b>[^0-9]|src=|href=|url\(|ZgotmplZ|NaN`).FindString(page.String()); found != "" {
		t.Errorf("the page has %q", found)
	}
	for _, want := range []string{"&lt;script&gt;alert(1)", "Denials in each 5 minutes", "New policy: 2\nOld policy: 0", "New policy: 0\nOld policy: 2"} {
		if !strings.Contains(page.String(), want) {
			t.Errorf("the page lacks %q", want)
		}
	}
	if err := replay(t, "", Options{Against: old}, "").WriteHTML(&page, Names{}); err != nil {
		t.Error(err)
	}
}

func TestTimelineLosesNothingAsItWidens(t *testing.T) {
	var line timeline
	sent := int64(0)
	for at := int64(-7); at < 4e9; at, sent = at+1+sent*sent, sent+1 {
		line.add(at*1e6, false, true)
	}
	for _, b := range line.buckets {
		sent -= b.denied
	}
	if sent != 0 || len(line.buckets) > maxBuckets || line.start%line.width != 0 {
		t.Error(sent, len(line.buckets), line.start, line.width)
	}
}

func TestDecisionLogGivesOnlyItsAttributesAndCosts(t *testing.T) {
	p, _ := policy.Parse([]byte(`{attributes: {secret: {header: S, secret: true}}, limits: [
		{name: hidden, match: {secret: hush}, unit: tokens, rate: 10/day}, {name: own-key, match: {key: "*"}, rate: 0/s}]}`))
	line := `{"time": 1, "key": "user=u", "attributes": {"secret": "` + p.Normalize("secret", "hush") + `"}, "cost": {"tokens": 6}, "policy_version": 1, "sample": 0.01, "dropped": 4}` + "\n"
	report, err := Run(t.Context(), Options{Policy: p}, []Log{{"log", strings.NewReader(line + line)}})
	if err != nil {
		t.Fatal(err)
	}
	got := fmt.Sprint(report.Allowed, report.Limits[0].Denied, report.Limits[1].Requests, report.Warnings)
	if !regexp.MustCompile(`^1 1 0 \[the decision log has only 1% .* dropped 8 decisions; .* no line has key\]$`).MatchString(got) {
		t.Error(got)
	}
}
