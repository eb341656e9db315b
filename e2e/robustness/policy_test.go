package robustness

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// limit is a limit of the policy. A call selects it by the attribute "limit", and has a counter for
// each "key". The model checks those that have a kind.
type limit struct {
	name, keys string
	history.Limit
}

const (
	budget     = "budget"
	budgetSize = 1000
	// modelBudget has room for one call with no cap, so the gateway must cap those that follow.
	modelBudget     = "model-tokens"
	modelBudgetSize = 300_000
	// editionPrefix starts the names of the limits that show which edition decided a call.
	editionPrefix = "edition-"
)

var quota = history.Limit{Kind: history.Quota, Size: 5}

// limits are the same in every edition.
var limits = []limit{
	{"hourly", "rate: 12/hour", history.Limit{Kind: history.Bucket, Size: 12, PerSecond: 12.0 / 3600}},
	{"flooded", "rate: 10/s, burst: 60", history.Limit{Kind: history.Bucket, Size: 60, PerSecond: 10}},
	{"bucket", "rate: 5/365day, algorithm: token_bucket, on_store_failure: closed", quota},
	{"leaky", "rate: 1/day, algorithm: leaky_bucket, max_wait: 96h, on_store_failure: closed", quota},
	{"fixed", "rate: 5/month, algorithm: fixed_window, on_store_failure: closed", quota},
	{"log", "rate: 5/365day, algorithm: sliding_log, on_store_failure: closed", quota},
	{"window", "rate: 5/365day, algorithm: sliding_window, on_store_failure: closed", quota},
	{"permits", "concurrency: 2, hold: 10min, on_store_failure: closed", history.Limit{Kind: history.Permits, Size: 2}},
	{name: "leased", keys: "rate: 10k/s, accuracy: leased"},
}

func checkedLimits() map[string]history.Limit {
	checked := map[string]history.Limit{
		budget:      {Kind: history.Budget},
		modelBudget: {Kind: history.ModelBudget, Size: modelBudgetSize},
	}
	for _, l := range limits {
		if l.Kind != "" {
			checked[l.name] = l.Limit
		}
	}
	return checked
}

// policy returns the text of an edition.
func (f *fleet) policy(number int) string {
	edition := f.editions[number]
	budgetKeys := fmt.Sprintf("unit: usd, rate: %v/month", edition.Budget)
	if edition.Timezone != "" {
		budgetKeys += ", timezone: " + edition.Timezone
	}
	var text strings.Builder
	text.WriteString("attributes: {tenant: {header: X-Tenant}}\n")
	fmt.Fprintf(&text, "owner: ops\nunits: {usd: {decimals: %d}}\nlimits:\n", edition.Decimals)
	fmt.Fprintf(&text, "  - {name: %s%d-all, match: {limit: '*'}, rate: 1M/s}\n", editionPrefix, number)
	for _, l := range append([]limit{{name: budget, keys: budgetKeys}}, limits...) {
		fmt.Fprintf(&text, "  - {name: %s, match: {limit: %[1]s}, per: [key], %s}\n", l.name, l.keys)
	}
	fmt.Fprintf(&text, "  - {name: %s%d-probes, match: {limit: probe}, rate: 1M/s}\n", editionPrefix, number)
	text.WriteString("  - {name: pages, match: {path: '/pages/*'}, per: [ip], rate: 1000/s}\n")
	fmt.Fprintf(&text, "  - {name: %s, match: {path: %s}, per: [tenant], unit: tokens, rate: %d/month}\n", modelBudget, chatPath, modelBudgetSize)
	return text.String()
}

func (f *fleet) policyFile() string { return filepath.Join(f.dir, "policy.yaml") }

func (f *fleet) replacePolicyFile(text string) {
	f.must(os.Rename(f.write("next.yaml", text), f.policyFile()))
}
