package replay

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/policy"
)

func replay(t *testing.T, limits string, options Options, texts ...string) *Report {
	t.Helper()
	var err error
	options.Policy, err = policy.Parse([]byte("{baseline: none, limits: [" + limits + "]}"))
	if err != nil {
		t.Fatal(err)
	}
	var logs []Log
	for i, text := range texts {
		logs = append(logs, Log{fmt.Sprint("log", i), strings.NewReader(text)})
	}
	options.Top = DefaultTop
	report, err := Run(t.Context(), options, logs)
	if err != nil {
		t.Fatal(err)
	}
	return report
}

func TestOrderOfLinesAndFilesDoesNotMatter(t *testing.T) {
	const limits = "{name: user, per: user, rate: 3/s}, {name: all, rate: 20/2s, algorithm: sliding_log}"
	random := rand.New(rand.NewPCG(5, 6))
	var rows []string
	for i := range 3000 {
		rows = append(rows, fmt.Sprintf("%d.%03d,u%d\n", i/20, i%20*50, random.IntN(4)))
	}
	want := replay(t, limits, Options{}, "time,user\n"+strings.Join(rows, ""))
	if want.Allowed == 0 || want.Limits[0].Denied == 0 || want.Limits[1].Denied == 0 {
		t.Fatalf("the sample tries too little: %+v", want)
	}
	logs := []string{"time,user\n", "time,user\n", "time,user\n"}
	for block := range slices.Chunk(rows, 200) {
		random.Shuffle(len(block), func(i, j int) { block[i], block[j] = block[j], block[i] })
		for _, row := range block {
			logs[random.IntN(3)] += row
		}
	}
	if got := replay(t, limits, Options{ReadOptions: ReadOptions{Reorder: 10 * time.Second}}, logs...); !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v\nwant %+v", got, want)
	}
}

func TestTiesGoInFileOrder(t *testing.T) {
	report := replay(t, "{name: n, unit: n, rate: 7/h}",
		Options{ReadOptions: ReadOptions{Reorder: time.Minute, Costs: []CostColumns{{"n", []string{"n"}}}}}, "time,n\n6,1\n5,7\n5,3\n", "time,n\n5,4\n")
	if report.Allowed != 1 {
		t.Fatalf("the cost of 7 did not go first: %+v", report)
	}
}

func TestSkippedLinesAreCountedAndNumbered(t *testing.T) {
	report := replay(t, "{name: a, unit: n, rate: 9/h}", Options{ReadOptions: ReadOptions{Reorder: 10 * time.Second, Costs: []CostColumns{{"n", []string{"x", "y"}}}}},
		"time,x,y\n100,1,1\n90,1,\n89,1,1\nsoon,1,1\n101,1.5,1\n102,-1,2\n"+strings.Repeat("1,1,1\n", 60))
	if got := [...]int64{report.Requests, report.Skipped, report.Late, report.Unreadable}; got != [...]int64{2, 64, 61, 3} {
		t.Errorf("got %v", got)
	}
	var text strings.Builder
	if err := report.Print(&text); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{
		"log0: line 4: it is 11s behind line 2, more than --reorder 10s", `line 5: time "soon"`,
		`line 6: the cost in "n" is finer than its unit`, `line 7: x "-1" is negative`, "and 51 more",
	} {
		if !strings.Contains(text.String(), want) {
			t.Errorf("no %q in\n%s", want, &text)
		}
	}
}

func TestCountIfReadsTheStatus(t *testing.T) {
	report := replay(t, "{name: logins, rate: 2/h, count_if: {status: 401}}, {name: slots, concurrency: 1}, {name: spend, unit: usd, per: tenant, rate: 1/h}", Options{},
		"time,Status\n0,200\n0,200\n0,200\n1,401\n1,401\n2,200\n")
	if report.Allowed != 5 || report.Limits[0].Denied != 1 || report.Limits[1].Denied != 0 {
		t.Errorf("got %+v", report)
	}
	want := []string{"no line has tenant", "no cost is given for spend (--cost usd=COLUMN)", "each request ends as it begins, so concurrency is not tried for slots"}
	if !reflect.DeepEqual(report.Warnings, want) {
		t.Errorf("got warnings %q", report.Warnings)
	}
}

func TestTopKeysSurviveACrowdAndCannotDriveATerminal(t *testing.T) {
	var log strings.Builder
	log.WriteString("time,user\n")
	for i := range maxTrackedKeys + 1000 {
		fmt.Fprintf(&log, "1,u%d\n", i)
		if i%1000 == 0 {
			log.WriteString("1,\x1b[2Jheavy\n")
		}
	}
	l := replay(t, "{name: a, per: user, rate: 0/s}", Options{}, log.String()).Limits[0]
	if want := (KeyReport{`user="\x1b[2Jheavy"`, 101}); l.TopKeys[0] != want || l.TopKeysExact || len(l.TopKeys) != DefaultTop {
		t.Fatalf("got %+v", l)
	}
}

func TestOneWrongTimeLosesNothing(t *testing.T) {
	log := "time\n" + strings.Repeat("20\n10\n", 5) + "99999\n" + strings.Repeat("15\n", 200)
	if report := replay(t, "{name: a, rate: 1/s}", Options{ReadOptions: ReadOptions{Reorder: time.Minute}}, log); report.Skipped != 0 || report.Allowed != 4 {
		t.Fatalf("got %+v", report)
	}
}

func TestOnlyLiveCountersMeetTheCap(t *testing.T) {
	var log strings.Builder
	log.WriteString("time,user\n")
	for i := range 500 {
		fmt.Fprintf(&log, "%d,%[1]d\n%[1]d,%[1]d\n", i)
	}
	for _, shadow := range []string{"true", "false"} {
		if report := replay(t, "{name: a, per: user, rate: 1/5s, shadow: "+shadow+"}", Options{MaxKeys: 40}, log.String()); report.Limits[0].Denied != 500 {
			t.Errorf("shadow %s: got %+v", shadow, report.Limits)
		}
		p, _ := policy.Parse([]byte("limits: [{name: a, per: user, rate: 1/h, shadow: " + shadow + "}]"))
		if _, err := Run(t.Context(), Options{Policy: p, MaxKeys: 40}, []Log{{"log", strings.NewReader(log.String())}}); err == nil || !strings.Contains(err.Error(), "--max-keys") {
			t.Errorf("shadow %s: got %v", shadow, err)
		}
	}
}
