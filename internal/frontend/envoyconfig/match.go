package envoyconfig

import (
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/base/binenc"
)

// Match gives the limit of the node that the last entry reaches, or nil. It never
// goes back to try another branch.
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

func (n *node) child(e Entry) *node {
	if exact := n.children[e]; exact != nil && e.Value != "" {
		return exact
	}
	for _, w := range n.wildcards {
		if w.Key == e.Key && !w.starInKey && fits(w.pieces, e.Value) ||
			w.starInKey && fits(w.pieces, e.Key+"_"+e.Value) {
			return w
		}
	}
	return n.children[Entry{Key: e.Key}]
}

func fits(pieces []string, text string) bool {
	text, ok := strings.CutPrefix(text, pieces[0])
	for _, piece := range pieces[1 : len(pieces)-1] {
		if ok {
			_, text, ok = strings.Cut(text, piece)
		}
	}
	return ok && strings.HasSuffix(text, pieces[len(pieces)-1])
}

// counted is the entry that a counter is kept for.
func (l *Limit) counted(entries []Entry, i int) Entry {
	if l.steps != nil && l.steps[i].shared {
		return l.steps[i].Entry
	}
	return entries[i]
}

// AppendKey names the counter of entries that matched the limit. Each text has
// its length before it, so that no two descriptors share one. It is stored data.
func (l *Limit) AppendKey(b []byte, entries []Entry) []byte {
	for i := range entries {
		e := l.counted(entries, i)
		b = binenc.Text(binenc.Text(b, e.Key), e.Value)
	}
	return b
}

// MetricName is Path, with the actual values where the file asks for them.
func (l *Limit) MetricName(entries []Entry) string {
	if !l.detailed && !slices.ContainsFunc(l.steps, func(n *node) bool { return n.valueToMetric }) {
		return l.Path
	}
	parts := make([]string, len(entries))
	for i := range entries {
		if l.detailed || l.steps[i].valueToMetric {
			parts[i] = l.counted(entries, i).String()
		} else {
			parts[i] = l.steps[i].String()
		}
	}
	return strings.Join(parts, ".")
}
