package envoyconfig

import (
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/base/binenc"
)

// Match follows the entries down the domain's tree, one level for each. It returns the limit of the
// node that the last entry reaches, or nil if there is none. It never backtracks to try another
// branch.
func (d *Domain) Match(entries []Entry) *Limit {
	n := &d.root
	for _, e := range entries {
		n = n.child(e)
		if n == nil {
			return nil
		}
	}
	return n.limit
}

// child returns the child that matches e, or nil. It prefers an exact match, then the first
// wildcard that matches, and then a child that has the key and no value.
func (n *node) child(e Entry) *node {
	if exact := n.children[e]; exact != nil && e.Value != "" {
		return exact
	}
	for _, w := range n.wildcards {
		if w.Key == e.Key && !w.starInKey && matchesWildcard(w.pieces, e.Value) ||
			w.starInKey && matchesWildcard(w.pieces, e.Key+"_"+e.Value) {
			return w
		}
	}
	return n.children[Entry{Key: e.Key}]
}

// matchesWildcard reports whether text matches the pattern whose pieces are separated by stars.
// There must be at least two pieces.
func matchesWildcard(pieces []string, text string) bool {
	text, ok := strings.CutPrefix(text, pieces[0])
	for _, piece := range pieces[1 : len(pieces)-1] {
		if ok {
			_, text, ok = strings.Cut(text, piece)
		}
	}
	return ok && strings.HasSuffix(text, pieces[len(pieces)-1])
}

// counterEntry returns the entry that stands for entries[i] in a counter's key. With
// share_threshold that is the wildcard pattern, and otherwise the entry itself.
func (l *Limit) counterEntry(entries []Entry, i int) Entry {
	if l.nodes != nil && l.nodes[i].shared {
		return l.nodes[i].Entry
	}
	return entries[i]
}

// AppendKey appends to b the key of the counter for entries, which must have matched the limit.
// Each key and value is prefixed by its length, so that different descriptors cannot collide. The
// key is a stored format, and must not change.
func (l *Limit) AppendKey(b []byte, entries []Entry) []byte {
	for i := range entries {
		e := l.counterEntry(entries, i)
		b = binenc.Text(b, e.Key)
		b = binenc.Text(b, e.Value)
	}
	return b
}

// MetricName returns the descriptor label of the metrics for entries, which must have matched the
// limit. It is Path, with the request's values filled in where detailed_metric or value_to_metric
// asks for them.
func (l *Limit) MetricName(entries []Entry) string {
	if !l.detailed && !slices.ContainsFunc(l.nodes, func(n *node) bool { return n.valueToMetric }) {
		return l.Path
	}
	parts := make([]string, len(entries))
	for i := range entries {
		if l.detailed || l.nodes[i].valueToMetric {
			parts[i] = l.counterEntry(entries, i).String()
		} else {
			parts[i] = l.nodes[i].String()
		}
	}
	return strings.Join(parts, ".")
}
