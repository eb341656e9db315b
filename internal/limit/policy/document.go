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

// Document is a policy's text together with its JWT keys, so that it needs no file. A control plane
// stores and sends policies in this form.
type Document struct {
	// Source is the policy's YAML or JSON.
	Source string `json:"source"`
	// Keys is the content of the key file that the jwt setting names, if it names one.
	Keys string `json:"keys,omitempty"`
}

// Extras are what a control plane adds to a Document when it is compiled.
type Extras struct {
	// Grants become exemptions, after the policy's own.
	Grants []Grant
	// Reads names attributes that the policy must read from requests, even if no limit uses them.
	Reads []string
}

// Grant is a temporary exemption that a control plane holds outside the policy's text.
type Grant struct {
	Name  string              `json:"name"`
	Match map[string][]string `json:"match,omitempty"`
	// Limits names the limits that the grant lifts. If it is empty, the grant lifts them all.
	Limits  []string  `json:"limits,omitempty"`
	Expires time.Time `json:"expires"`
}

// NewDocument makes a Document from the content of a policy file, and reads the key file that the
// policy names, relative to dir. It reports only a wrong encoding or a bad key file, and leaves
// other problems for Compile to find.
func NewDocument(dir string, content []byte) (Document, error) {
	text, err := decodeText(content)
	if err != nil {
		return Document{}, yamlfile.Problems{
			{Line: 1, Column: 1, Message: "the file is not UTF-8", Suggestion: "save it as UTF-8"},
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

// ReadDocument reads a policy file, and returns it as NewDocument does.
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

// Compile parses the document and applies the extras. It does no I/O, so the policy's lookup has no
// rows yet. Its error is a yamlfile.Problems.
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

// addGrant adds a grant as a temporary exemption. If the grant is unsafe or invalid under this
// policy, addGrant leaves it out, and records why in Policy.Voided.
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

// ProposalProblems returns the problems that matter only when the policy is proposed to a control
// plane: limits with no owner, and a lookup that reads a file. It returns nil if there are none.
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
