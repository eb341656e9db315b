package fleet

// MoneyDecimals is how finely usage has money.
const MoneyDecimals = 9

// UsageKey is what the usage of models is summed by.
type UsageKey struct {
	// Hour counts from the epoch.
	Hour     int64  `json:"hour"`
	Tenant   string `json:"tenant"`
	Model    string `json:"model"`
	Route    string `json:"route"`
	Upstream string `json:"upstream"`
	// Unit is that of the money, and empty for a model with no price.
	Unit string `json:"unit"`
}

// UsageCounts are sums. Input includes Cached and CacheWrite.
type UsageCounts struct {
	Calls int64 `json:"calls"`
	// Estimated counts the calls whose usage the provider did not report.
	Estimated  int64 `json:"estimated_calls"`
	Input      int64 `json:"input_tokens"`
	Cached     int64 `json:"cached_input_tokens"`
	CacheWrite int64 `json:"cache_write_tokens"`
	Output     int64 `json:"output_tokens"`
	// Money has MoneyDecimals.
	Money int64 `json:"money,omitempty"`
}

// Plus adds them.
func (c UsageCounts) Plus(o UsageCounts) UsageCounts {
	return UsageCounts{
		c.Calls + o.Calls,
		c.Estimated + o.Estimated,
		c.Input + o.Input,
		c.Cached + o.Cached,
		c.CacheWrite + o.CacheWrite,
		c.Output + o.Output,
		c.Money + o.Money,
	}
}

// Usage is a key's counts.
type Usage struct {
	UsageKey
	UsageCounts
}

// UsageBatch is taken once, since a source's are sent in the order of their numbers.
type UsageBatch struct {
	Source string  `json:"source"`
	Number int64   `json:"number"`
	Rows   []Usage `json:"rows"`
}
