package policy

import (
	"cmp"
	"slices"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v4"

	"github.com/weirhq/weir/internal/base/yamlfile"
)

// writtenSecret is a secret value that the policy's text has in the clear, with its position and
// its digest.
type writtenSecret struct {
	at           *node
	text, digest string
}

// normalizeValue normalises a value from the policy in the same way as a request's value. It
// records the position of a secret that is written in the clear, for HideSecrets.
func (p *parser) normalizeValue(form spelling, n *node, text string) string {
	spelled := form.normalize(text)
	if form.secret && !strings.EqualFold(spelled, text) {
		p.policy.secrets = append(p.policy.secrets, writtenSecret{n, text, spelled})
	}
	return spelled
}

// HideSecrets returns the document with each secret value replaced by its digest. p must have been
// compiled from d. It keeps the text's layout, unless a secret is escaped or spans lines. It
// returns a yamlfile.Problems if hiding a secret would change the policy's meaning.
func (p *Policy) HideSecrets(d Document) (Document, error) {
	if p.secrets == nil {
		return d, nil
	}
	for _, hide := range []func(string) string{p.hideInPlace, p.hideInTree} {
		hidden := Document{hide(d.Source), d.Keys}
		again, err := hidden.Compile(Extras{})
		if err == nil && again.secrets == nil && len(Diff(p, again)) == 0 {
			return hidden, nil
		}
	}
	s := p.secrets[0]
	return d, yamlfile.Problems{
		{
			Line:       s.at.Line,
			Column:     s.at.Column,
			Message:    "a secret cannot be stored, since an alias also uses it as a value that is not secret",
			Suggestion: "write " + s.digest + " in its place",
		},
	}
}

// hideInPlace replaces the secrets in the text itself, which keeps its layout.
func (p *Policy) hideInPlace(source string) string {
	lines := strings.SplitAfter(source, "\n")
	secrets := slices.Clone(p.secrets)
	// Replace from the end, so that the positions of the remaining secrets stay valid.
	slices.SortFunc(secrets, func(a, b writtenSecret) int {
		return cmp.Or(b.at.Line-a.at.Line, b.at.Column-a.at.Column)
	})
	for _, s := range slices.Compact(secrets) {
		n := s.at.Line - 1
		column := s.at.Column - 1
		if n < len(lines) && column < utf8.RuneCountInString(lines[n]) {
			line := []rune(lines[n])
			lines[n] = string(line[:column]) + strings.Replace(string(line[column:]), s.text, s.digest, 1)
		}
	}
	return strings.Join(lines, "")
}

// hideInTree replaces the secrets in the parsed YAML and prints it again, which loses its layout.
func (p *Policy) hideInTree(source string) string {
	digests := map[[2]int]string{}
	for _, s := range p.secrets {
		digests[[2]int{s.at.Line, s.at.Column}] = s.digest
	}
	var hide func(*node)
	hide = func(n *node) {
		if digest := digests[[2]int{n.Line, n.Column}]; digest != "" && n.Kind == yaml.ScalarNode {
			n.Value = digest
			n.Tag = "!!str"
			n.Style = 0
		}
		for _, child := range n.Content {
			hide(child)
		}
	}
	root, _ := yamlfile.Load([]byte(source)) // The same source has been loaded before.
	hide(root)
	text, _ := yaml.Marshal(root) // The caller checks the result.
	return string(text)
}

// ExposedSecret returns the name of an attribute that is secret in old, and that next would use
// without hashing. It returns "" if there is none.
func ExposedSecret(old, next *Policy) string {
	for _, name := range next.attributes.names {
		if old.IsSecret(name) && !next.IsSecret(name) {
			return name
		}
	}
	return ""
}
