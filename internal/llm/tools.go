package llm

import (
	"cmp"
	"regexp"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

const (
	webSearch     = "web_search"
	codeExecution = "code_execution"
	// assumedUses is how many uses of a tool are reserved where the request does not bound them.
	assumedUses = 5
	// maxToolDepth bounds the nesting of tools within tools, since each level is parsed again.
	maxToolDepth = 4
)

var toolDate = regexp.MustCompile(`_\d{4}_?\d\d_?\d\d$`)

// ToolName returns a tool's type without the date that marks its version, such as web_search for
// web_search_20250305.
func ToolName(kind string) string {
	if kind == "function" {
		return kind
	}
	return toolDate.ReplaceAllString(kind, "")
}

// noteTool records what a tool's definition means for the call's cost. It reports whether the
// tool's loading is deferred, so that it is not part of the initial prompt.
func (r *Request) noteTool(tool jsontext.Value) (isDeferred bool) { return r.noteToolAt(tool, 0) }

// noteToolAt is noteTool for a tool at the given depth of nesting.
func (r *Request) noteToolAt(tool jsontext.Value, depth int) (isDeferred bool) {
	if depth > maxToolDepth {
		r.addTool(tooMany, 0)
		return false
	}
	// If the key "type" is repeated, servers differ in which value they use, so every value counts.
	var kinds []string
	var maxUses int64
	var isHosted bool
	members := 0
	lastKey := ""
	eachMemberOf(tool, func(name string, value jsontext.Value) {
		if value.Kind() == 'n' {
			return
		}
		members++
		lastKey = name
		switch strings.ToLower(name) {
		case "type":
			kinds = append(kinds, ToolName(textOf(value)))
		case "model":
			r.NamesOthers = true
		case "defer_loading":
			isDeferred = value.Kind() == 't'
		case "max_uses":
			uses, _ := countOf(value)
			maxUses = max(maxUses, uses)
		case "cache_control":
			r.noteCache(value)
		case "environment":
			isHosted = isHosted || !isLocal(value)
		case "definition":
			isDeferred = r.noteToolAt(value, depth+1)
		case "tools":
			eachItemOf(value, func(inner jsontext.Value) { r.noteToolAt(inner, depth+1) })
		}
	})
	// A function may have no type. Some servers name a tool of their own by its only key.
	if kinds == nil && members == 1 && lastKey != "name" && lastKey != "function" {
		kinds = []string{lastKey}
	}
	for _, kind := range kinds {
		switch {
		case isClientTool(kind) || kind == "shell" && !isHosted:
		case isFreeServerTool(kind):
			r.RunsTools = true
		default:
			r.addTool(kind, maxUses)
		}
	}
	return isDeferred
}

// isLocal reports whether a shell's environment is the caller's own, and not a container.
func isLocal(environment jsontext.Value) bool {
	var shape struct {
		Type string `json:"type"`
	}
	return json.Unmarshal(environment, &shape) == nil && shape.Type == "local"
}

// isClientTool reports whether the caller runs the tool, or it only wraps or names others.
func isClientTool(name string) bool {
	switch name {
	case "function", "custom", "namespace", "local_shell", "apply_patch", "bash", "text_editor", "memory",
		"computer", "computer_use_preview", "computer_toolset", "browser_toolset",
		"tool_definition", "tool_reference", "mcp_tool_reference", "mcp_toolset_reference":
		return true
	}
	return false
}

// isFreeServerTool reports whether the provider runs the tool, and bills only its tokens.
func isFreeServerTool(name string) bool {
	switch name {
	case "mcp", "mcp_toolset", "web_fetch", "tool_search", "tool_search_tool_bm25", "tool_search_tool_regex":
		return true
	}
	return false
}

// addTool records a tool that the provider runs, and that may have a fee.
func (r *Request) addTool(name string, maxUses int64) {
	r.RunsTools = true
	if r.tools == nil {
		r.tools = map[string]int64{}
	}
	if len(r.tools) >= maxExtras {
		name = tooMany
	}
	r.tools[name] = max(r.tools[name], maxUses)
}

// eachUse maps each of the request's tools that may have a fee to the result of count. It returns
// nil if there are no such tools.
func (r *Request) eachUse(count func(tool string, maxUses int64) int64) map[string]int64 {
	if r.tools == nil {
		return nil
	}
	counts := make(map[string]int64, len(r.tools))
	for tool, maxUses := range r.tools {
		counts[tool] = count(tool, maxUses)
	}
	return counts
}

// expectedUses returns the number of uses of a tool to reserve before the call.
func (r *Request) expectedUses(tool string, maxUses int64) int64 {
	if reportedAs(tool, r.API) == "" {
		return 1
	}
	return cmp.Or(maxUses, r.maxToolCalls, assumedUses)
}

// reportedAs returns the name under which a response of the API shows each use of a tool, or "" if
// it shows none.
func reportedAs(tool string, api API) string {
	if api != Responses && api != Messages {
		return ""
	}
	switch tool {
	case webSearch, "web_search_preview":
		return webSearch
	case "file_search", "code_interpreter", "image_generation", "shell", codeExecution:
		return tool
	}
	return ""
}

// uses counts the uses of each tool, by the name that reportedAs gives it.
type uses map[string]int64

// usesOf returns how often the response used a tool. A tool whose uses responses do not show counts
// as used once.
func (m *Meter) usesOf(tool string, api API) int64 {
	name := reportedAs(tool, api)
	if name == "" {
		return 1
	}
	billed := max(m.searches, m.reported.Tools.Searches.tokens())
	if name == webSearch && billed > 0 {
		return billed
	}
	return max(m.begun[name], m.listed[name])
}

// readItem reads an item of a response's output, or a block of its content. If that is the use of a
// provider's tool, it is added to counts. If withText is true, its generated text is metered too.
func (m *Meter) readItem(counts *uses, withText bool) error {
	d := m.decoder
	if d.PeekKind() != '{' {
		return d.SkipValue()
	}
	var kind, name string
	err := eachMember(d, func(key string) error {
		switch {
		case (key == "type" || key == "name") && d.PeekKind() == '"':
			token, err := d.ReadToken()
			if key == "type" {
				kind = token.String()
			} else {
				name = token.String()
			}
			return err
		case withText:
			return m.readText(key)
		}
		return d.SkipValue()
	})
	tool, isUse := strings.CutSuffix(kind, "_call")
	if kind == "server_tool_use" {
		tool = name
		isUse = true
	}
	if strings.HasSuffix(tool, codeExecution) {
		tool = codeExecution
	}
	if isUse && reportedAs(tool, Responses) != "" {
		if *counts == nil {
			*counts = uses{}
		}
		(*counts)[tool]++
	}
	return err
}

// billedSearches returns the number of web searches in a response's tool_usage.
func billedSearches(toolUsage jsontext.Value) int64 {
	var shape struct {
		Search struct {
			Requests count `json:"num_requests"`
		} `json:"web_search"`
	}
	_ = json.Unmarshal(toolUsage, &shape) // if the shape differs, the output's items are counted instead
	return shape.Search.Requests.tokens()
}
