package llm

import (
	"cmp"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/weirhq/weir/internal/limit/amount"
)

// These are the units in which a call has a cost, besides any unit of money.
const (
	// TokensUnit counts input and output tokens together.
	TokensUnit = "tokens"
	// InputUnit counts input tokens.
	InputUnit = "input_tokens"
	// OutputUnit counts output tokens.
	OutputUnit = "output_tokens"
	// UncachedUnit is TokensUnit without the input that was read from the provider's cache.
	UncachedUnit = "uncached_tokens"
	// UncachedInputUnit is InputUnit without the input that was read from the provider's cache.
	UncachedInputUnit = "uncached_input_tokens"
)

// maxTokens is far above any real count, and keeps sums from overflowing.
const maxTokens = 1_000_000_000

// Usage is the number of tokens that a call has used. Input includes Cached, the tokens read from
// the provider's prompt cache, and CacheWrite, the tokens written to it.
type Usage struct{ Input, Cached, CacheWrite, Output int64 }

// AppendCosts appends the usage in each token unit to costs, and returns the result. For embeddings
// it leaves out OutputUnit, so that an exhausted limit on output does not deny a call that has
// none.
func (u Usage) AppendCosts(costs []amount.Cost, api API) []amount.Cost {
	add := func(unit string, tokens int64) {
		costs = append(costs, amount.Cost{Unit: unit, Amount: amount.Decimal{Digits: tokens}})
	}
	add(TokensUnit, u.Input+u.Output)
	add(InputUnit, u.Input)
	add(UncachedUnit, u.Input-u.Cached+u.Output)
	add(UncachedInputUnit, u.Input-u.Cached)
	if api != Embeddings {
		add(OutputUnit, u.Output)
	}
	return costs
}

// Bill holds everything that the price of a call depends on.
type Bill struct {
	Usage
	// LongWrite is the part of CacheWrite that is cached for longer than the default. AudioInput
	// and AudioOutput are the parts of Input and Output that are audio.
	LongWrite, AudioInput, AudioOutput int64
	// Asked is the tier of the request, and Served the tier that the provider has reported.
	Asked, Served Tier
	// Uses says how often each tool that may have a fee was used.
	Uses map[string]int64
}

// usageReport is a response's usage object. It has the fields of every API, since compatible
// servers mix them.
type usageReport struct {
	Prompt        count      `json:"prompt_tokens"`
	Completion    count      `json:"completion_tokens"`
	Input         count      `json:"input_tokens"`
	Output        count      `json:"output_tokens"`
	Total         count      `json:"total_tokens"`
	CacheRead     count      `json:"cache_read_input_tokens"`
	CacheWrite    count      `json:"cache_creation_input_tokens"`
	CacheHit      count      `json:"prompt_cache_hit_tokens"`
	PromptDetails details    `json:"prompt_tokens_details"`
	InputDetails  details    `json:"input_tokens_details"`
	Iterations    iterations `json:"iterations"`
	Cached        count      `json:"cached_tokens"`
	// The remaining fields affect the price, but not the token counts.
	CompletionDetails details `json:"completion_tokens_details"`
	Creation          struct {
		Short count `json:"ephemeral_5m_input_tokens"`
		Long  count `json:"ephemeral_1h_input_tokens"`
	} `json:"cache_creation"`
	Tools struct {
		Searches count `json:"web_search_requests"`
	} `json:"server_tool_use"`
	Service string `json:"service_tier"`
	Speed   string `json:"speed"`
	Region  string `json:"inference_geo"`
}

// iterations is the sum of the usage in Anthropic's list of iterations. The top-level counts leave
// out some iterations that are billed, such as a compaction.
type iterations Usage

// UnmarshalJSON adds up the list. It never fails, so that another server's field of the same name
// cannot spoil the rest of the report.
func (p *iterations) UnmarshalJSON(list []byte) error {
	var each []struct {
		usageReport
		Nested jsontext.Value `json:"iterations"`
	}
	_ = json.Unmarshal(list, &each) // another server's field of that name must not spoil the rest
	for i := range each {
		u := each[i].usage()
		*p = iterations{
			min(p.Input+u.Input, maxTokens),
			p.Cached + u.Cached,
			p.CacheWrite + u.CacheWrite,
			min(p.Output+u.Output, maxTokens),
		}
	}
	return nil
}

// details is OpenAI's breakdown of a token count.
type details struct {
	Cached     count `json:"cached_tokens"`
	CacheWrite count `json:"cache_write_tokens"`
	Audio      count `json:"audio_tokens"`
	Writes     struct {
		Short count `json:"ttl_30m_tokens"`
		Long  count `json:"ttl_12h_tokens"`
	} `json:"cache_write_tokens_details"`
}

// count is a number of tokens in a report. It is a float because some servers write 12.0.
type count float64

// tokens returns the count as an integer from 0 to maxTokens.
func (c count) tokens() int64 { return int64(max(min(c, maxTokens), 0)) }

// update overwrites r's counts with those that a later report has. Reports are cumulative, so they
// are not added.
func (r *usageReport) update(later *usageReport) {
	r.Prompt = cmp.Or(later.Prompt, r.Prompt)
	r.Completion = cmp.Or(later.Completion, r.Completion)
	r.Total = later.Total
	r.Input = cmp.Or(later.Input, r.Input)
	r.Output = cmp.Or(later.Output, r.Output)
	r.CacheRead = cmp.Or(later.CacheRead, r.CacheRead)
	r.CacheWrite = cmp.Or(later.CacheWrite, r.CacheWrite)
	r.CacheHit = cmp.Or(later.CacheHit, r.CacheHit)
	r.PromptDetails = cmp.Or(later.PromptDetails, r.PromptDetails)
	r.InputDetails = cmp.Or(later.InputDetails, r.InputDetails)
	r.Iterations = cmp.Or(later.Iterations, r.Iterations)
	r.Cached = cmp.Or(later.Cached, r.Cached)
	r.CompletionDetails = cmp.Or(later.CompletionDetails, r.CompletionDetails)
	r.Creation = cmp.Or(later.Creation, r.Creation)
	r.Tools = cmp.Or(later.Tools, r.Tools)
}

// splitsWrites reports whether the report breaks cache writes down by lifetime, which shows in a
// count for the default lifetime.
func (r *usageReport) splitsWrites() bool {
	return r.Creation.Short+r.InputDetails.Writes.Short+r.PromptDetails.Writes.Short > 0
}

// usage converts the report to a Usage, whichever API's fields it has.
func (r *usageReport) usage() (u Usage) {
	// Anthropic's input_tokens excludes cached tokens, while OpenAI's counts include them.
	u.Input = cmp.Or(r.Prompt.tokens(), r.Input.tokens()+r.CacheRead.tokens()+r.CacheWrite.tokens())
	u.Output = cmp.Or(r.Completion, r.Output).tokens()
	if u.Input == 0 {
		u.Input = max(r.Total.tokens()-u.Output, 0)
	}
	// Some servers count reasoning tokens only in the total.
	u.Output = max(u.Output, r.Total.tokens()-u.Input)
	u.Cached = cmp.Or(r.PromptDetails.Cached, r.InputDetails.Cached, r.CacheRead, r.CacheHit, r.Cached).tokens()
	u.CacheWrite = cmp.Or(r.PromptDetails.CacheWrite, r.InputDetails.CacheWrite, r.CacheWrite).tokens()
	if r.Iterations.Input+r.Iterations.Output > u.Input+u.Output {
		u = Usage(r.Iterations)
	}
	u.Cached = min(u.Cached, u.Input)
	u.CacheWrite = min(u.CacheWrite, u.Input-u.Cached)
	return u
}
