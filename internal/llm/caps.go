package llm

import (
	"bytes"
	"regexp"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

// The fields that cap an answer. The last is llama.cpp's, where it overrules the others.
const (
	tokensField     = "max_tokens"
	completionField = "max_completion_tokens"
	outputField     = "max_output_tokens"
	predictField    = "n_predict"
)

// LeastCap is the smallest cap that every API accepts.
const LeastCap = 16

// OutputCap is a cap that the gateway adds to a request. The zero value is none.
type OutputCap struct {
	Field  string
	Tokens int64
}

// capField is one that the client wrote.
type capField struct {
	name string
	at   span
	// lifts says that its value is one by which servers mean no cap, such as -1.
	lifts, isNull bool
}

func isCapField(name string) bool {
	return name == tokensField || name == completionField || name == outputField || name == predictField
}

func (r *Request) readCap(name string, value jsontext.Value, at span) error {
	tokens, isNumber := countOf(value)
	isNull := value.Kind() == 'n'
	if !isNumber && !isNull {
		return invalid(name, "must be a number")
	}
	// At Anthropic, a cap of 0 fills the cache and generates nothing.
	asksForNothing := r.API == Messages && name == tokensField && string(value) == "0"
	r.caps = append(
		r.caps,
		capField{name: name, at: at, isNull: isNull, lifts: isNumber && tokens == 0 && !asksForNothing},
	)
	r.Cap = max(r.Cap, tokens)
	return nil
}

// settleCap sets CapBinds, once all fields have been read.
func (r *Request) settleCap() {
	for _, field := range r.caps {
		if field.lifts {
			r.CapBinds = false
			return
		}
		isOwn := field.name == r.capField() || r.API == Chat && field.name == completionField
		r.CapBinds = r.CapBinds || isOwn && !field.isNull
	}
}

func (r *Request) capField() string {
	switch r.API {
	case Responses:
		return outputField
	case Chat, Completions, Messages:
		return tokensField
	}
	return ""
}

// NeedsCap reports whether only the model bounds the answer, and a cap could be added.
func (r *Request) NeedsCap() bool { return !r.CapBinds && r.capField() != "" }

// CapFor returns a cap of so many tokens for the server at that host.
//
// OpenAI's newer models refuse max_tokens in a chat, and many other servers silently ignore
// max_completion_tokens. So an unknown server gets the first, whose failure can be seen.
func (r *Request) CapFor(host string, tokens int64) OutputCap {
	isOpenAI := strings.HasSuffix(host, ".openai.com") || strings.HasSuffix(host, ".openai.azure.com")
	if r.API == Chat && isOpenAI {
		return OutputCap{completionField, tokens}
	}
	return OutputCap{r.capField(), tokens}
}

var digits = regexp.MustCompile(`\d+`)

// After takes a provider's refusal of a request with this cap. If the cap may be at fault, it
// returns one to try in its place, which is never higher. That is the zero value if none is needed.
func (c OutputCap) After(api API, refusal []byte) (next OutputCap, ok bool) {
	// A model's longest answer is at least this, so a smaller number means something else.
	const leastMaximum = 1024
	quotesCap := false
	stated := int64(0)
	for _, text := range digits.FindAll(refusal, -1) {
		number, _ := strconv.ParseInt(string(text), 10, 64) // one that is out of range is above the cap
		quotesCap = quotesCap || number == c.Tokens
		if number >= leastMaximum && number < c.Tokens {
			stated = max(stated, number)
		}
	}
	namesField := bytes.Contains(refusal, []byte(c.Field))
	other := tokensField
	if c.Field == tokensField {
		other = completionField
	}
	// A server that lacks the newer field does not suggest the older.
	wantsOther := c.Field == completionField || bytes.Contains(refusal, []byte(other))
	switch {
	case !namesField && !quotesCap:
		return c, false
	case bytes.Contains(bytes.ToLower(refusal), []byte("context")):
		// What the prompt leaves of the model's context is less than the cap, and so bounds the answer.
		return OutputCap{}, true
	case stated > 0:
		return OutputCap{c.Field, stated}, true
	case api == Chat && wantsOther && !quotesCap:
		return OutputCap{other, c.Tokens}, true
	}
	return OutputCap{c.Field, max(c.Tokens/4, leastMaximum)}, c.Tokens > leastMaximum
}
