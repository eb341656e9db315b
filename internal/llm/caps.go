package llm

import (
	"bytes"
	"regexp"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

// These are the request fields that cap the output. The last is llama.cpp's, where it overrides the
// others.
const (
	tokensField     = "max_tokens"
	completionField = "max_completion_tokens"
	outputField     = "max_output_tokens"
	predictField    = "n_predict"
)

// MinCap is the smallest output cap that every API accepts, in tokens.
const MinCap = 16

// OutputCap is a limit on output tokens that the gateway adds to a request, with the name of the
// field to put it in. The zero value means no cap.
type OutputCap struct {
	Field  string
	Tokens int64
}

// capField is a cap that the client wrote in the request.
type capField struct {
	name string
	at   span
	// lifts is true if the value is one that servers take to mean no cap, such as -1.
	lifts  bool
	isNull bool
}

func isCapField(name string) bool {
	return name == tokensField || name == completionField || name == outputField || name == predictField
}

// readCap records a cap field of the request. It returns an error if the value is neither a number
// nor null.
func (r *Request) readCap(name string, value jsontext.Value, at span) error {
	tokens, isNumber := countOf(value)
	isNull := value.Kind() == 'n'
	if !isNumber && !isNull {
		return invalid(name, "must be a number")
	}
	// At Anthropic, a cap of 0 fills the cache and generates nothing.
	asksForNothing := r.API == Messages && name == tokensField && string(value) == "0"
	lifts := isNumber && tokens == 0 && !asksForNothing
	r.caps = append(r.caps, capField{name: name, at: at, isNull: isNull, lifts: lifts})
	r.Cap = max(r.Cap, tokens)
	return nil
}

// resolveCap sets CapBinds. It must be called after all fields have been read.
func (r *Request) resolveCap() {
	for _, field := range r.caps {
		if field.lifts {
			r.CapBinds = false
			return
		}
		isOwn := field.name == r.capField() || r.API == Chat && field.name == completionField
		r.CapBinds = r.CapBinds || isOwn && !field.isNull
	}
}

// capField returns the usual field for a cap in the request's API, or "" if the API takes none.
func (r *Request) capField() string {
	switch r.API {
	case Responses:
		return outputField
	case Chat, Completions, Messages:
		return tokensField
	}
	return ""
}

// NeedsCap reports whether the request has no cap that the server will obey, although its API
// accepts one.
func (r *Request) NeedsCap() bool { return !r.CapBinds && r.capField() != "" }

// CapFor returns a cap of the given tokens, in the field that suits the server at host.
//
// OpenAI's newer models reject max_tokens in a chat, while many other servers silently ignore
// max_completion_tokens. An unknown server therefore gets max_tokens, whose failure is visible.
func (r *Request) CapFor(host string, tokens int64) OutputCap {
	isOpenAI := strings.HasSuffix(host, ".openai.com") || strings.HasSuffix(host, ".openai.azure.com")
	if r.API == Chat && isOpenAI {
		return OutputCap{completionField, tokens}
	}
	return OutputCap{r.capField(), tokens}
}

var digits = regexp.MustCompile(`\d+`)

// AfterRejection examines the body of the error with which a provider rejected a request that had
// this cap. If the cap may be the cause, it returns true and the cap to retry with, which is never
// higher. A zero cap then means to retry without one.
func (c OutputCap) AfterRejection(api API, errorBody []byte) (next OutputCap, ok bool) {
	// Every model can generate at least this many tokens, so a smaller number in the error is not
	// the model's maximum.
	const leastMaximum = 1024
	quotesCap := false
	stated := int64(0)
	for _, text := range digits.FindAll(errorBody, -1) {
		number, _ := strconv.ParseInt(string(text), 10, 64) // a number out of range is above the cap
		quotesCap = quotesCap || number == c.Tokens
		if number >= leastMaximum && number < c.Tokens {
			stated = max(stated, number)
		}
	}
	namesField := bytes.Contains(errorBody, []byte(c.Field))
	other := tokensField
	if c.Field == tokensField {
		other = completionField
	}
	// A server that does not know max_completion_tokens will not suggest max_tokens in its place.
	wantsOther := c.Field == completionField || bytes.Contains(errorBody, []byte(other))
	switch {
	case !namesField && !quotesCap:
		return c, false
	case bytes.Contains(bytes.ToLower(errorBody), []byte("context")):
		// The prompt leaves less of the model's context window than the cap, so the window bounds
		// the output and no cap is needed.
		return OutputCap{}, true
	case stated > 0:
		return OutputCap{c.Field, stated}, true
	case api == Chat && wantsOther && !quotesCap:
		return OutputCap{other, c.Tokens}, true
	}
	return OutputCap{c.Field, max(c.Tokens/4, leastMaximum)}, c.Tokens > leastMaximum
}
