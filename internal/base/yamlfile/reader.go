package yamlfile

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v4"
)

// Node is a value with its place in the file. Nil stands for an absent one.
type Node = yaml.Node

// Reader reads values. It notes a fault and goes on, so that one run finds all.
type Reader struct {
	faults, warnings Problems
}

// Fail notes a fault.
func (r *Reader) Fail(at *Node, suggestion, format string, args ...any) {
	r.faults = append(r.faults, problemAt(at, fmt.Sprintf(format, args...), suggestion))
}

// Warn notes something valid that is probably not what was meant.
func (r *Reader) Warn(at *Node, suggestion, format string, args ...any) {
	r.warnings = append(r.warnings, problemAt(at, fmt.Sprintf(format, args...), suggestion))
}

// problemAt takes the file's start for an absent value, since a reload must never end a node.
func problemAt(at *Node, message, suggestion string) Problem {
	at = cmp.Or(at, &Node{Line: 1, Column: 1})
	return Problem{at.Line, at.Column, message, suggestion}
}

// Err is nil, or the faults as Problems.
func (r *Reader) Err() error {
	if len(r.faults) == 0 {
		return nil
	}
	return inOrder(r.faults)
}

// Warnings lists the warnings.
func (r *Reader) Warnings() Problems { return inOrder(r.warnings) }

// inOrder also drops the repeats that aliases cause.
func inOrder(problems Problems) Problems {
	slices.SortFunc(problems, func(a, b Problem) int {
		return cmp.Or(a.Line-b.Line, a.Column-b.Column, strings.Compare(a.Message, b.Message))
	})
	return slices.Compact(problems)
}

// IsNull reports whether a key was given no value.
func IsNull(n *Node) bool { return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null" }

// IsMap reports whether n holds keys and values.
func IsMap(n *Node) bool { return n.Kind == yaml.MappingNode }

// IsList reports whether n holds items.
func IsList(n *Node) bool { return n.Kind == yaml.SequenceNode }

// Scalar is a value from elsewhere, to be read like one from a file.
func Scalar(text string) *Node { return &Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text} }

// Map is one of keys and values in turn, whose faults are reported at another node.
func Map(at *Node, content ...*Node) *Node {
	return &Node{Kind: yaml.MappingNode, Tag: "!!map", Content: content, Line: at.Line, Column: at.Column}
}

func resolve(n *Node) *Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

// Pair is a key and its value.
type Pair struct{ Key, Value *Node }

// Pairs lists a map's entries, with those that << merges in.
func (r *Reader) Pairs(n *Node, what string) []Pair {
	if n == nil || IsNull(n) {
		return nil
	}
	if !IsMap(n) {
		r.Fail(n, "write it as key: value pairs, with a space after each colon", "%s must be a map", what)
		return nil
	}
	var pairs, merged []Pair
	seen := make(map[string]int, len(n.Content)/2)
	for i := 0; i < len(n.Content); i += 2 {
		key := resolve(n.Content[i])
		value := resolve(n.Content[i+1])
		switch {
		case key.Kind != yaml.ScalarNode:
			r.Fail(
				key,
				"put quotes around a value that holds braces or brackets",
				"a key in %s must be plain text",
				what,
			)
		case key.ShortTag() == "!!merge":
			for _, source := range r.Items(value) {
				merged = append(merged, r.Pairs(source, "what << merges")...)
			}
		case seen[key.Value] != 0:
			r.Fail(
				key,
				"remove one of them",
				"%.64q is given twice in %s, first on line %d",
				key.Value,
				what,
				seen[key.Value],
			)
		default:
			pairs = append(pairs, Pair{key, value})
			seen[key.Value] = key.Line
		}
	}
	for _, pair := range merged {
		if seen[pair.Key.Value] == 0 {
			pairs = append(pairs, pair)
			seen[pair.Key.Value] = pair.Key.Line
		}
	}
	return pairs
}

// Fields is a map's values by key.
type Fields map[string]*Node

// Fields reads a map that may have only the given keys. A key that is plainly
// a slip for one of them is also read as that one, to spare follow-on errors.
func (r *Reader) Fields(n *Node, what string, keys ...string) Fields {
	fields := Fields{}
	for _, pair := range r.Pairs(n, what) {
		key := pair.Key.Value
		if !slices.Contains(keys, key) {
			r.Fail(pair.Key, Suggest(key, keys), "unknown key %.64q in %s", key, what)
			meant, isClose := Nearest(key, keys)
			if !isClose || fields[meant] != nil || IsNull(pair.Value) {
				continue
			}
			key = meant
		}
		if IsNull(pair.Value) {
			r.Fail(pair.Key, "give it one ([] for an empty list), or remove the key", "%s has no value", key)
			continue
		}
		fields[key] = pair.Value
	}
	return fields
}

// Items lists a list's items. Any other value is a list of one.
func (r *Reader) Items(n *Node) []*Node {
	if n == nil {
		return nil
	}
	if n.Kind != yaml.SequenceNode {
		return []*Node{n}
	}
	items := make([]*Node, len(n.Content))
	for i, item := range n.Content {
		items[i] = resolve(item)
	}
	return items
}

// Text reads a single value of any type as text. ok is false for an absent one.
func (r *Reader) Text(n *Node, what string) (text string, ok bool) {
	switch {
	case n == nil:
		return "", false
	case n.Kind != yaml.ScalarNode || IsNull(n):
		r.Fail(n, "write one value, in quotes if it holds braces or brackets", "%s must be a single value", what)
		return "", false
	case n.ShortTag() == "!!bool":
		return strings.ToLower(n.Value), true
	}
	return n.Value, true
}

// Bool is false for an absent value.
func (r *Reader) Bool(n *Node, what string) bool {
	text, ok := r.Text(n, what)
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true
	case "false", "no", "off":
	default:
		if ok {
			r.Fail(n, "write true or false", "%s cannot be %.64q", what, text)
		}
	}
	return false
}

// Int reads a whole number within bounds, or gives the fallback.
func (r *Reader) Int(n *Node, what string, least, most, fallback int) int {
	text, ok := r.Text(n, what)
	if !ok {
		return fallback
	}
	number, err := strconv.Atoi(text)
	if err != nil || number < least || number > most {
		suggestion := fmt.Sprintf("write a whole number from %d to %d", least, most)
		if least == most {
			suggestion = fmt.Sprintf("write %d", least)
		}
		r.Fail(n, suggestion, "%s cannot be %.64q", what, text)
		return fallback
	}
	return number
}

// Choice gives the index of the value among the choices, or -1.
func (r *Reader) Choice(n *Node, what string, choices ...string) int {
	text, ok := r.Text(n, what)
	index := slices.Index(choices, strings.NewReplacer("-", "_", " ", "_").Replace(strings.ToLower(text)))
	if ok && index < 0 {
		r.Fail(n, Suggest(text, choices), "unknown %s %.64q", what, text)
	}
	return index
}
