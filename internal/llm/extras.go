package llm

import (
	"cmp"
	"slices"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

const (
	// maxExtras is the most unknown fields, and the most tools with fees, that are tracked for one
	// request. No real request has that many. Any excess is recorded under the name tooMany, which
	// has no price.
	maxExtras = 64
	tooMany   = "(too many)"
)

// Extras describes what a request asks for that may cost more than its model's plain tokens. It
// includes everything that is not known to be free of charge.
type Extras struct {
	// NamesOthers is true if the provider may run other models besides the one that the request
	// names.
	NamesOthers bool
	// Tier is the class of service that the request asks for.
	Tier Tier

	// unlisted holds the names of the request's fields that are not known to be free.
	unlisted []string
	// tools maps each tool that is not known to be free to its max_uses, or to 0 if it has none.
	tools        map[string]int64
	maxToolCalls int64
	// audioInput is the number of the prompt's estimated tokens that are audio.
	audioInput int64
	// These fields are true if the request asks for prompt caching, for caching beyond the default
	// lifetime, and for audio output, respectively.
	hasCache, hasLongCache, hasAudioOutput bool
}

// Tier is a call's class of service, from the fields service_tier, speed and inference_geo.
type Tier struct{ Service, Speed, Region string }

// flexTier costs less than the standard tier, so it needs no price.
const flexTier = "flex"

// name returns the tier's key in a price table, such as priority or fast+us. It returns "" for the
// standard tier.
func (t Tier) name() string {
	var name string
	for _, part := range [...]string{t.Service, t.Speed, t.Region} {
		switch part {
		case "", "auto", "default", "standard", "standard_only", "on_demand", "global", "not_available":
		default:
			name += "+" + part
		}
	}
	return strings.TrimPrefix(name, "+")
}

// update overwrites the fields that a provider has reported. It ignores the service "auto", which a
// stream only echoes from the request at its start.
func (t *Tier) update(reported Tier) {
	if reported.Service != "auto" {
		t.Service = cmp.Or(reported.Service, t.Service)
	}
	t.Speed = cmp.Or(reported.Speed, t.Speed)
	t.Region = cmp.Or(reported.Region, t.Region)
}

// noteField records what the presence of a top-level field means for the call's cost. It is called
// for each field that is not null.
func (r *Request) noteField(name string) {
	switch name {
	case "web_search_options":
		r.addTool(webSearch, 1)
	case "audio":
		r.hasAudioOutput = true
	case "conversation":
		r.HasUnseenInput = true
	case "mcp_servers":
		r.RunsTools = true
	case "prompt":
		// In the Responses API this field names a stored prompt, which may bring tools of its own.
		if r.API == Responses {
			r.RunsTools = true
			r.addUnlisted(name)
		}
	default:
		if !isKnownField(name) {
			r.addUnlisted(name)
		}
	}
}

// addUnlisted records a field that is not known to be free.
func (r *Request) addUnlisted(name string) {
	if len(r.unlisted) >= maxExtras {
		r.unlisted[0] = tooMany
	} else if !slices.Contains(r.unlisted, name) {
		r.unlisted = append(r.unlisted, name)
	}
}

// isKnownField reports whether a field costs nothing beyond the tokens that usage reports, or has
// its value checked where it is read.
func isKnownField(name string) bool {
	switch name {
	case // These are judged by their values.
		"model", "models", "fallbacks", "background", "service_tier", "speed", "inference_geo", "modalities",
		"tools", "functions", "cache_control", "prompt_cache_options":
	case // These are the prompt.
		"messages", "input", "instructions", "system", "suffix", "previous_response_id", "prediction", "image":
	case // These shape the output.
		tokensField, completionField, outputField, "n", "best_of", "stream", "stream_options", "temperature",
		"top_p", "top_k", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "top_logprobs",
		"seed", "stop", "stop_sequences", "echo", "response_format", "text", "verbosity", "output_config",
		"output_format", "reasoning", "reasoning_effort", "thinking", "include", "dimensions", "encoding_format",
		"tool_choice", "function_call", "parallel_tool_calls", "max_tool_calls":
	case // These manage the context and its cache.
		"truncation", "context_management", "compaction", "store", "prompt_cache_key", "prompt_cache_retention",
		"fallback_credit_token":
	case // These label the call.
		"user", "safety_identifier", "metadata", "diagnostics":
	case // Compatible servers add these.
		predictField, "n_cmpl", "min_p", "typical_p", "repetition_penalty", "repeat_penalty", "min_tokens",
		"ignore_eos", "stop_token_ids", "random_seed", "cache_prompt", "chat_template_kwargs", "enable_thinking",
		"input_type":
	default:
		return false
	}
	return true
}

// noteModalities records whether the modalities field asks for audio, or for an unknown kind of
// output.
func (r *Request) noteModalities(list jsontext.Value) {
	if list.Kind() != '[' {
		r.addUnlisted("modalities")
	}
	eachItemOf(list, func(item jsontext.Value) {
		switch textOf(item) {
		case "text":
		case "audio":
			r.hasAudioOutput = true
		default:
			r.addUnlisted("modalities")
		}
	})
}

// noteCache records an object that asks for prompt caching. Any lifetime other than the providers'
// defaults counts as long, since it may cost more than an ordinary cache write.
func (r *Request) noteCache(control jsontext.Value) {
	r.hasCache = r.hasCache || control.Kind() == '{'
	eachMemberOf(control, func(name string, value jsontext.Value) {
		if !strings.EqualFold(name, "ttl") || value.Kind() == 'n' {
			return
		}
		ttl := textOf(value)
		if ttl != "5m" && ttl != "30m" {
			r.hasLongCache = true
		}
	})
}
