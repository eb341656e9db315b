package policy

import (
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
)

func TestEveryRateAlgorithmIsDescribedAndInTheSchema(t *testing.T) {
	var names []string
	for _, kind := range algorithm.RateKinds() {
		names = append(names, strconv.Quote(kind.String()))
		p, err := Parse([]byte("limits: [{name: a, rate: 5/min, algorithm: " + kind.String() + "}]"))
		if err != nil {
			t.Fatal(err)
		}
		if len(p.Summaries(time.Now())) == 0 {
			t.Errorf("%s has no summary", kind)
		}
	}
	schema, err := os.ReadFile("policy.schema.json")
	if want := `"enum": [` + strings.Join(names, ", ") + "]"; err != nil || !strings.Contains(string(schema), want) {
		t.Errorf("the schema lacks %s: %v", want, err)
	}
}
