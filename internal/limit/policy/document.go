package policy

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/base/yamlfile"
)

// Document is a policy that needs no file, as a control plane stores and sends it.
type Document struct {
	Source string `json:"source"`
	// Keys is the content of the file that jwt names, if it names one.
	Keys string `json:"keys,omitempty"`
}

// Extras are what a control plane adds to a document.
type Extras struct {
	Grants []Grant
	// Reads are attributes that the policy must keep, even if no limit uses them.
	Reads []string
}

// Grant is a temporary exemption.
type Grant struct {
	Name  string              `json:"name"`
	Match map[string][]string `json:"match,omitempty"`
	// Limits is empty to lift them all.
	Limits  []string  `json:"limits,omitempty"`
	Expires time.Time `json:"expires"`
}

// NewDocument takes a file's content, and reads the keys that it names from its
// folder. It leaves other faults for Compile to find.
func NewDocument(dir string, content []byte) (Document, error) {
	text, err := decodeText(content)
	if err != nil {
		return Document{}, yamlfile.Problems{
			{Line: 1, Column: 1, Message: "the file is not UTF-8", Suggestion: "save it as that"},
		}
	}
	d := Document{Source: string(text)}
	p, _ := Parse(text)
	if p == nil || p.Sources.JWT == nil {
		return d, nil
	}
	readFile := func(ref *fileRef) ([]byte, error) { return yamlfile.ReadFile(ref.resolve(dir)) }
	if problems := p.loadKeys(readFile); problems != nil {
		return d, problems
	}
	d.Keys = p.Sources.JWT.JWKS + p.Sources.JWT.PublicKey
	return d, nil
}

// ReadDocument is NewDocument for a file.
func ReadDocument(path string) (Document, error) {
	content, err := yamlfile.ReadFile(path)
	if err != nil {
		return Document{}, err
	}
	if len(content) > yamlfile.MaxSize {
		_, err = Parse(content)
		return Document{}, err
	}
	return NewDocument(filepath.Dir(path), content)
}

// Compile gives a policy whose lookup has no rows yet. Its error is a yamlfile.Problems.
func (d Document) Compile(extras Extras) (*Policy, error) {
	p, err := parse([]byte(d.Source), extras)
	if err != nil {
		return nil, err
	}
	sentKeys := func(*fileRef) ([]byte, error) {
		if d.Keys == "" {
			return nil, errors.New("the keys in that file were not sent with the policy")
		}
		return []byte(d.Keys), nil
	}
	if problems := p.loadKeys(sentKeys); problems != nil {
		return nil, problems
	}
	return p, nil
}

// addGrant leaves out one that this version makes unsafe, or gives nothing to lift.
func (p *parser) addGrant(g Grant) {
	own := &parser{policy: p.policy, limitNodes: p.limitNodes, clientSupplied: p.clientSupplied}
	source, err := json.Marshal(g)
	var n *node
	if err == nil {
		n, err = yamlfile.Load(source)
	}
	if err != nil {
		p.policy.Voided = append(p.policy.Voided, fmt.Errorf("exemption %s: %w", Printable(g.Name), err))
		return
	}
	captured := len(p.policy.attributes.captured)
	x := own.parseExemption(n, map[string]*node{})
	if len(p.policy.attributes.captured) > captured {
		p.policy.attributes.captured = p.policy.attributes.captured[:captured]
		own.Fail(n, "write * in its place", "its path names a segment")
	}
	faults, _ := errors.AsType[yamlfile.Problems](own.Err())
	for _, fault := range faults {
		reason := fmt.Errorf("exemption %s: %s; %s", Printable(g.Name), fault.Message, fault.Suggestion)
		p.policy.Voided = append(p.policy.Voided, reason)
	}
	x.Temporary = true
	// A grant that names a missing limit still lifts the other limits that it names.
	isFatal := func(f yamlfile.Problem) bool { return !strings.HasPrefix(f.Message, noSuchLimit) }
	if !slices.ContainsFunc(faults, isFatal) {
		p.policy.Exemptions = append(p.policy.Exemptions, x)
	}
}

// ProposalProblems are what only a control plane minds, or nil.
func (p *Policy) ProposalProblems() (problems yamlfile.Problems) {
	problems = append(problems, p.ownerless...)
	if l := p.Lookup; l != nil && l.file != nil {
		problems = append(problems, yamlfile.Problem{
			Line:    l.file.line,
			Column:  l.file.column,
			Message: "nodes cannot read a lookup's file from here",
			Suggestion: fmt.Sprintf(
				"remove file, keep table: %[1]s, and after proposing run `weir table import %[1]s %[2]s`",
				Printable(cmp.Or(l.Table, "customers")),
				Printable(l.file.path),
			),
		})
	}
	return problems
}
