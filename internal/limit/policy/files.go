package policy

import (
	"cmp"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/weirhq/weir/internal/base/yamlfile"
)

// Load reads and parses a policy file, and the key file and lookup file that it names.
func Load(path string) (*Policy, error) {
	source, err := yamlfile.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return ParseIn(filepath.Dir(path), source)
}

// ParseIn is like Parse, but also reads the files that the policy names, relative to dir. The
// policy reads the attributes in reads even if no limit uses them.
func ParseIn(dir string, source []byte, reads ...string) (*Policy, error) {
	p, err := parse(source, Extras{Reads: reads})
	if err != nil {
		return nil, err
	}
	problems := p.loadKeys(func(ref *fileRef) ([]byte, error) { return yamlfile.ReadFile(ref.resolve(dir)) })
	if p.Lookup != nil {
		readRows := func(ref *fileRef) ([]byte, error) { return ReadRows(ref.resolve(dir)) }
		problems = append(problems, p.Lookup.file.load(readRows, p.Lookup.SetRows)...)
		p.warnAt(p.Lookup.file, p.Lookup.Warnings())
	}
	if problems != nil {
		return nil, problems
	}
	return p, nil
}

// loadKeys loads the JWKS or PEM file that the policy names, if any, by calling read.
func (p *Policy) loadKeys(read func(*fileRef) ([]byte, error)) yamlfile.Problems {
	useJWKS := func(content []byte) error {
		warnings, err := p.Sources.JWT.setJWKS(content)
		p.warnAt(p.jwksFile, warnings)
		return err
	}
	return append(p.jwksFile.load(read, useJWKS), p.keyFile.load(read, p.Sources.JWT.setPublicKey)...)
}

// warnAt adds warnings about a file's content, at the place where the policy names that file. Each
// warning is a message, optionally followed by "; " and a suggestion.
func (p *Policy) warnAt(ref *fileRef, warnings []string) {
	for _, warning := range warnings {
		message, suggestion, _ := strings.Cut(warning, "; ")
		p.Warnings = append(p.Warnings, yamlfile.Problem{
			Line:       ref.line,
			Column:     ref.column,
			Message:    ref.path + ": " + message,
			Suggestion: cmp.Or(suggestion, "correct that file if this is not meant"),
		})
	}
}

// KeyFile returns the path of the JWKS or PEM file that verifies tokens, or "" if there is none.
func (p *Policy) KeyFile() string {
	if ref := cmp.Or(p.jwksFile, p.keyFile); ref != nil {
		return ref.path
	}
	return ""
}

// SourcesWithKeys returns a copy of the policy's Sources that uses new content for its KeyFile, and
// any warnings about the keys. The policy must have a KeyFile, and is not changed.
func (p *Policy) SourcesWithKeys(content []byte) (sources Sources, warnings []string, err error) {
	sources = p.Sources
	sources.JWT = new(*p.Sources.JWT)
	if p.jwksFile == nil {
		return sources, nil, sources.JWT.setPublicKey(content)
	}
	warnings, err = sources.JWT.setJWKS(content)
	return sources, warnings, err
}

// resolve joins a relative path to dir, stores the result in ref, and returns it.
func (ref *fileRef) resolve(dir string) string {
	if !filepath.IsAbs(ref.path) {
		ref.path = filepath.Join(dir, ref.path)
	}
	return ref.path
}

// load reads the file with read, and passes its content to use. It reports an error from either at
// the place where the policy names the file. It does nothing if ref is nil.
func (ref *fileRef) load(read func(*fileRef) ([]byte, error), use func([]byte) error) yamlfile.Problems {
	if ref == nil {
		return nil
	}
	content, err := read(ref)
	suggestion := "a relative path starts from the policy's folder"
	if err == nil {
		err = use(content)
		suggestion = "correct that file"
		if err == nil {
			return nil
		}
		err = fmt.Errorf("%s: %w", ref.path, err)
	}
	return yamlfile.Problems{{Line: ref.line, Column: ref.column, Message: err.Error(), Suggestion: suggestion}}
}
