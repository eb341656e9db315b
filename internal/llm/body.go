package llm

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// edit replaces a span of the request's body with text.
type edit struct {
	span
	text []byte
}

// Body returns the body to send to the provider, as slices to be concatenated. It is the client's
// body with up to three changes: it names the given model, asks for usage if LacksUsage is set, and
// has the given cap unless that is zero. All other bytes are unchanged. Body must not be called
// after DropBody.
func (r *Request) Body(model string, limit OutputCap) (parts [][]byte) {
	var edits []edit
	if model != r.bodyModel && r.model.to > 0 {
		quoted, _ := jsontext.AppendQuote(nil, model) // a model's name is valid UTF-8
		edits = append(edits, edit{r.model, quoted})
	}
	if r.LacksUsage {
		edits = append(edits, r.askForUsage())
	}
	if limit.Tokens > 0 {
		edits = append(edits, r.setCap(limit)...)
	}
	slices.SortStableFunc(edits, func(a, b edit) int { return cmp.Compare(a.from, b.from) })
	at := int64(0)
	for _, e := range edits {
		parts = append(parts, r.body[at:e.from], e.text)
		at = e.to
	}
	return append(parts, r.body[at:])
}

// addField returns an edit that adds a field at the end of the body's object. value must be JSON.
func (r *Request) addField(name, value string) edit {
	end := int64(bytes.LastIndexByte(r.body, '}'))
	text := fmt.Appendf(nil, ",%q:%s", name, value)
	if bytes.HasSuffix(bytes.TrimSpace(r.body[:end]), []byte("{")) {
		text = text[1:]
	}
	return edit{span{end, end}, text}
}

// askForUsage returns an edit that sets stream_options.include_usage, and keeps the other stream
// options.
func (r *Request) askForUsage() edit {
	if r.options.to == 0 {
		return r.addField("stream_options", `{"include_usage":true}`)
	}
	var options map[string]jsontext.Value
	_ = json.Unmarshal(r.body[r.options.from:r.options.to], &options) // Parse has validated the options
	if options == nil {
		options = map[string]jsontext.Value{}
	}
	options["include_usage"] = jsontext.Value("true")
	text, _ := json.Marshal(options, json.Deterministic(true)) // every value is valid JSON
	return edit{r.options, text}
}

// setCap returns the edits that set the cap. They also clear the caps in other fields, which a
// server might obey instead.
func (r *Request) setCap(limit OutputCap) (edits []edit) {
	number := strconv.FormatInt(limit.Tokens, 10)
	isSet := false
	for _, field := range r.caps {
		text := "null"
		if field.name == limit.Field || field.name == predictField {
			text = number
		}
		isSet = isSet || field.name == limit.Field
		edits = append(edits, edit{field.at, []byte(text)})
	}
	if !isSet {
		edits = append(edits, r.addField(limit.Field, number))
	}
	return edits
}

// DropBody releases the request's body, which a long stream would otherwise keep in memory.
func (r *Request) DropBody() { r.body = nil }
