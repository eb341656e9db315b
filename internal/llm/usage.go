package llm

import (
	"cmp"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/weirhq/weir/internal/limit/amount"
)

// The units that a call carries, besides any of money.
const (
	TokensUnit = "tokens"
	InputUnit  = "input_tokens"
	OutputUnit = "output_tokens"
	// These two leave out the input that was read from the provider's cache.
	UncachedUnit      = "uncached_tokens"
	UncachedInputUnit = "uncached_input_tokens"
)

// maxTokens is far above any real count, and keeps sums from overflowing.
const maxTokens = 1_000_000_000

// Usage is in tokens. Input includes those read from the provider's cache, and those written to it.
type Usage struct{ Input, Cached, CacheWrite, Output int64 }

// AppendCosts leaves out the output of a call that has none, which a spent limit on it must not refuse.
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

// Bill is all that the price of a call depends on.
type Bill struct {
	Usage
	// LongWrite is a part of CacheWrite, AudioInput of Input, and AudioOutput of Output.
	LongWrite, AudioInput, AudioOutput int64
	// Asked is the tier of the request, and Served the tier that the provider has reported.
	Asked, Served Tier
	// Uses says how often each tool that may have a fee was used.
	Uses map[string]int64
}

// report has the fields of every API. Compatible servers mix them.
type report struct {
	Prompt        count   `json:"prompt_tokens"`
	Completion    count   `json:"completion_tokens"`
	Input         count   `json:"input_tokens"`
	Output        count   `json:"output_tokens"`
	Total         count   `json:"total_tokens"`
	CacheRead     count   `json:"cache_read_input_tokens"`
	CacheWrite    count   `json:"cache_creation_input_tokens"`
	CacheHit      count   `json:"prompt_cache_hit_tokens"`
	PromptDetails details `json:"prompt_tokens_details"`
	InputDetails  details `json:"input_tokens_details"`
	Passes        passes  `json:"iterations"`
	Cached        count   `json:"cached_tokens"`
	// The rest changes only the price.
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

// passes sums Anthropic's iterations. Its other counts leave some out, such as a compaction, which is billed.
type passes Usage

func (p *passes) UnmarshalJSON(list []byte) error {
	var each []struct {
		report
		Nested jsontext.Value `json:"iterations"`
	}
	_ = json.Unmarshal(list, &each) // another server's field of that name must not spoil the rest
	for i := range each {
		u := each[i].usage()
		*p = passes{
			min(p.Input+u.Input, maxTokens),
			p.Cached + u.Cached,
			p.CacheWrite + u.CacheWrite,
			min(p.Output+u.Output, maxTokens),
		}
	}
	return nil
}

type details struct {
	Cached     count `json:"cached_tokens"`
	CacheWrite count `json:"cache_write_tokens"`
	Audio      count `json:"audio_tokens"`
	Writes     struct {
		Short count `json:"ttl_30m_tokens"`
		Long  count `json:"ttl_12h_tokens"`
	} `json:"cache_write_tokens_details"`
}

// count is a float, since some servers write 12.0.
type count float64

func (c count) tokens() int64 { return int64(max(min(c, maxTokens), 0)) }

// update overwrites what a later report has, since each is cumulative.
func (r *report) update(later *report) {
	r.Prompt, r.Completion, r.Total = cmp.Or(
		later.Prompt,
		r.Prompt,
	), cmp.Or(
		later.Completion,
		r.Completion,
	), later.Total
	r.Input, r.Output = cmp.Or(later.Input, r.Input), cmp.Or(later.Output, r.Output)
	r.CacheRead, r.CacheWrite, r.CacheHit = cmp.Or(
		later.CacheRead,
		r.CacheRead,
	), cmp.Or(
		later.CacheWrite,
		r.CacheWrite,
	), cmp.Or(
		later.CacheHit,
		r.CacheHit,
	)
	r.PromptDetails, r.InputDetails = cmp.Or(
		later.PromptDetails,
		r.PromptDetails,
	), cmp.Or(
		later.InputDetails,
		r.InputDetails,
	)
	r.Passes, r.Cached = cmp.Or(later.Passes, r.Passes), cmp.Or(later.Cached, r.Cached)
	r.CompletionDetails = cmp.Or(later.CompletionDetails, r.CompletionDetails)
	r.Creation, r.Tools = cmp.Or(later.Creation, r.Creation), cmp.Or(later.Tools, r.Tools)
}

// splitsWrites reports whether it says how many tokens were cached for the usual, short time.
func (r *report) splitsWrites() bool {
	return r.Creation.Short+r.InputDetails.Writes.Short+r.PromptDetails.Writes.Short > 0
}

func (r *report) usage() (u Usage) {
	// Anthropic's input_tokens leaves out the cache's, and OpenAI's counts include them.
	u.Input = cmp.Or(r.Prompt.tokens(), r.Input.tokens()+r.CacheRead.tokens()+r.CacheWrite.tokens())
	u.Output = cmp.Or(r.Completion, r.Output).tokens()
	if u.Input == 0 {
		u.Input = max(r.Total.tokens()-u.Output, 0)
	}
	// Some count reasoning only in the total.
	u.Output = max(u.Output, r.Total.tokens()-u.Input)
	u.Cached = cmp.Or(r.PromptDetails.Cached, r.InputDetails.Cached, r.CacheRead, r.CacheHit, r.Cached).tokens()
	u.CacheWrite = cmp.Or(r.PromptDetails.CacheWrite, r.InputDetails.CacheWrite, r.CacheWrite).tokens()
	if r.Passes.Input+r.Passes.Output > u.Input+u.Output {
		u = Usage(r.Passes)
	}
	u.Cached = min(u.Cached, u.Input)
	u.CacheWrite = min(u.CacheWrite, u.Input-u.Cached)
	return u
}
