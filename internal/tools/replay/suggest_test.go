package replay

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/testenv"
)

// checkSuggestion holds it to a real replay of its policy.
func checkSuggestion(t *testing.T, w SuggestOptions, log string) *Suggestion {
	t.Helper()
	w.Reorder, w.Owner, w.Period = DefaultReorder, "ops: #1", cmp.Or(w.Period, "min")
	s, err := Suggest(t.Context(), w, []Log{{"log", strings.NewReader(log)}})
	if err != nil {
		t.Fatal(err)
	}
	p, err := policy.Parse([]byte(s.Policy))
	if err != nil || len(p.Warnings) > 0 || p.ProposalProblems() != nil {
		t.Fatal(err, s.Policy)
	}
	report, err := Run(t.Context(), Options{Policy: p, ReadOptions: w.ReadOptions, Top: maxTrackedKeys}, []Log{{"log", strings.NewReader(log)}})
	if err != nil {
		t.Fatal(err)
	}
	if report.Requests != s.Requests || report.Denied != s.Denied || int64(len(report.Limits[0].TopKeys)) != s.DeniedCallers || report.Limits[1].Denied != 0 {
		t.Errorf("a replay gives %+v for %+v", report, s)
	}
	shareOf := func(trial Trial) float64 {
		if w.Of == OfCallers {
			return float64(trial.DeniedCallers) / float64(s.Callers)
		}
		return float64(trial.Denied) / float64(s.Requests)
	}
	if shareOf(s.Trial) > w.Share || len(s.Others) == 2 && shareOf(s.Others[0]) <= w.Share {
		t.Errorf("for %v of %s:\n%s", w.Share, w.Of, s.Policy)
	}
	return s
}

func TestSuggestionForARealLogMeetsItsTarget(t *testing.T) {
	log, err := os.ReadFile(testenv.Data(t, "access.log"))
	if err != nil {
		t.Fatal(err)
	}
	for _, w := range []SuggestOptions{{Share: 0.01, Of: OfRequests}, {Share: 0.05, Of: OfRequests}, {Share: 0.01, Of: OfCallers}, {Share: 0, Of: OfRequests}, {Share: 0.02, Of: OfCallers, Period: "day"}} {
		s := checkSuggestion(t, w, string(log))
		if got := float64(s.Denied) / float64(s.Requests); fmt.Sprint(s.Per, s.Requests, s.Callers) != "[ip] 10000 1753" || w.Of == OfRequests && got < 0.8*w.Share {
			t.Errorf("%+v", s)
		}
	}
}

func TestSuggestionsAgreeWithReplays(t *testing.T) {
	random := rand.New(rand.NewPCG(7, 8))
	log := "time,tenant,ip,spent\n"
	for i := range 1500 {
		spent := fmt.Sprintf("%.3f", random.ExpFloat64())
		if i%50 == 0 {
			spent = ""
		}
		log += fmt.Sprintf("%d.%d,t%d,2001:db8::%x,%s\n", i/3, i%3, int(random.ExpFloat64()*8), i, spent)
	}
	costs := ReadOptions{Costs: []CostColumns{{"us d", []string{"spent"}}}}
	for want, w := range map[string]SuggestOptions{
		"[tenant] false": {Share: 0.03, Of: OfRequests}, "[ip] true": {Share: 0.1, Of: OfRequests, Per: []string{"ip"}, Period: "10s"},
		"[tenant ip] false": {Share: 0.1, Of: OfCallers, Per: []string{"tenant", "ip"}, ReadOptions: costs},
	} {
		s := checkSuggestion(t, w, log)
		if got := fmt.Sprint(s.Per, s.Callers == 1); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestSuggestSaysWhatIsMissing(t *testing.T) {
	for _, c := range []struct {
		wish      SuggestOptions
		log, want string
	}{
		{SuggestOptions{}, "", "the logs have no request"},
		{SuggestOptions{}, "time,ip\nsoon,1\n", "1 lines were skipped; log: line 2"},
		{SuggestOptions{Per: []string{"team"}}, "time,ip\n1,1\n", "no line has team"},
		{SuggestOptions{Of: OfCallers}, "time,path\n1,/\n", "name what tells callers apart"},
		{SuggestOptions{Period: "fortnight"}, "time,ip\n1,1\n", "--period"},
		{SuggestOptions{ReadOptions: ReadOptions{Costs: []CostColumns{{"n", []string{"n"}}}}}, `{"time": 1}`, "no line has a cost in n"},
	} {
		c.wish.Period = cmp.Or(c.wish.Period, "min")
		if _, err := Suggest(t.Context(), c.wish, []Log{{"log", strings.NewReader(c.log)}}); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}
