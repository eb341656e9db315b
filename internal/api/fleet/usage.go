package fleet

// MoneyDecimals is the number of decimal places in UsageCounts.Money.
const MoneyDecimals = 9

// UsageKey is the set of labels by which calls to models are grouped and counted.
type UsageKey struct {
	// Hour is the number of hours since the Unix epoch.
	Hour     int64  `json:"hour"`
	Tenant   string `json:"tenant"`
	Model    string `json:"model"`
	Route    string `json:"route"`
	Upstream string `json:"upstream"`
	// Unit is the currency of UsageCounts.Money. It is empty for a model with no price.
	Unit string `json:"unit"`
}

// UsageCounts holds the totals for a group of calls to models. Input includes the tokens in Cached
// and CacheWrite.
type UsageCounts struct {
	Calls int64 `json:"calls"`
	// Estimated counts the calls whose usage the provider did not report.
	Estimated  int64 `json:"estimated_calls"`
	Input      int64 `json:"input_tokens"`
	Cached     int64 `json:"cached_input_tokens"`
	CacheWrite int64 `json:"cache_write_tokens"`
	Output     int64 `json:"output_tokens"`
	// Money is the cost, as a fixed-point number with MoneyDecimals decimal places.
	Money int64 `json:"money,omitempty"`
}

// Plus returns the sum of c and o, and changes neither.
func (c UsageCounts) Plus(o UsageCounts) UsageCounts {
	c.Calls += o.Calls
	c.Estimated += o.Estimated
	c.Input += o.Input
	c.Cached += o.Cached
	c.CacheWrite += o.CacheWrite
	c.Output += o.Output
	c.Money += o.Money
	return c
}

// Usage holds the counts for one UsageKey.
type Usage struct {
	UsageKey
	UsageCounts
	// Call identifies the one call that the counts are of, so that a node that is told of the call
	// again after a crash counts it once. It is empty in a sum.
	Call string `json:"call,omitzero"`
}

// UsageBatch is a numbered set of usage rows from one process of a node, which Source identifies.
// Batches are sent in the order of their numbers, so the control plane can ignore a batch that it
// already has.
type UsageBatch struct {
	Source string  `json:"source"`
	Number int64   `json:"number"`
	Rows   []Usage `json:"rows"`
}
