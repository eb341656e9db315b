// Package yamlfile reads YAML or JSON that people write, and gathers every
// fault with its line and a suggestion.
package yamlfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"

	"go.yaml.in/yaml/v4"
)

// MaxSize bounds a file, both as written and with its aliases expanded.
const MaxSize = 8 << 20

// ReadFile reads just enough of a large file for Load to refuse it.
func ReadFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, MaxSize+1))
}

// Load parses one document. Its error is a Problems.
func Load(source []byte) (*Node, error) {
	if len(source) > MaxSize {
		return nil, Problems{
			{1, 1, "the file is larger than 8 MiB", "shorten it, for example with lists of values in one match"},
		}
	}
	decoder := yaml.NewDecoder(bytes.NewReader(joinSurrogates(source)))
	var root *Node
	for {
		var document Node
		err := decoder.Decode(&document)
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return nil, Problems{syntaxProblem(err, source)}
		}
		if len(document.Content) == 0 || IsNull(document.Content[0]) {
			continue
		}
		if root != nil {
			return nil, Problems{
				{document.Line, 1, "a second document starts here", "join the two, and remove the ---"},
			}
		}
		root = document.Content[0]
	}
	if root == nil {
		return nil, Problems{{1, 1, "the file is empty", "start from what `weir init` writes"}}
	}
	if _, blown := expandedSize(root, map[*Node]int{}); blown != nil {
		return nil, Problems{
			{
				blown.Line,
				blown.Column,
				"YAML aliases blow the file up beyond 8 MiB, or refer to themselves",
				"use fewer aliases",
			},
		}
	}
	return root, nil
}

var escapePattern = regexp.MustCompile(`\\\\|(?i:\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})`)

// joinSurrogates rewrites the one escape of JSON that YAML lacks.
func joinSurrogates(source []byte) []byte {
	if !bytes.Contains(source, []byte(`\u`)) || !json.Valid(source) {
		return source
	}
	return escapePattern.ReplaceAllFunc(source, func(escape []byte) []byte {
		var text string
		if len(escape) == 2 || json.Unmarshal(fmt.Appendf(nil, `"%s"`, escape), &text) != nil {
			return escape
		}
		return []byte(text)
	})
}

// noBreakPattern finds a no-break space that indents, or follows a key or a dash, as in text copied from a web page.
var noBreakPattern = regexp.MustCompile(`(?m)^ *(?:- *)?(?:[\w.-]+:)?\x{a0}`)

func syntaxProblem(err error, source []byte) Problem {
	if at := noBreakPattern.FindIndex(source); at != nil {
		line := bytes.Count(source[:at[0]], []byte("\n")) + 1
		column := at[1] - at[0] - 1
		return Problem{
			line,
			column,
			"this is not valid YAML: it has a no-break space where a plain one belongs",
			"type the spaces on this line again",
		}
	}
	problem := Problem{
		1,
		1,
		err.Error(),
		"check the indentation (spaces, not tabs) and brackets, and quote any value with * { } : or #",
	}
	if located, ok := errors.AsType[*yaml.LoadError](err); ok {
		problem.Line = max(located.Mark.Line, 1)
		problem.Column = max(located.Mark.Column, 1)
		problem.Message = "this is not valid YAML: " + located.Message
		if from := located.ContextMark.Line; from > 0 && from != problem.Line {
			problem.Message += fmt.Sprintf(" (%s from line %d)", located.ContextMsg, from)
		}
	}
	return problem
}

// expandedSize measures without expanding, and returns the node at which the
// size passes MaxSize.
func expandedSize(n *Node, anchored map[*Node]int) (size int, blown *Node) {
	if n.Kind == yaml.AliasNode {
		size, done := anchored[n.Alias]
		if !done {
			return 0, n
		}
		return size, nil
	}
	size = 1 + len(n.Value)
	for _, child := range n.Content {
		childSize, blown := expandedSize(child, anchored)
		if blown != nil {
			return 0, blown
		}
		size += childSize
		if size > MaxSize {
			return 0, child
		}
	}
	if n.Anchor != "" {
		anchored[n] = size
	}
	return size, nil
}
