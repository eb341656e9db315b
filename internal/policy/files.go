package policy

import (
	"bytes"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/weirhq/weir/internal/yamlfile"
)

// Load reads a policy file, and the files that it names.
func Load(path string) (*Policy, error) {
	source, err := yamlfile.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return ParseIn(filepath.Dir(path), source)
}

// ParseIn is Parse, and also reads the files that the policy names, relative to a folder.
func ParseIn(dir string, source []byte) (*Policy, error) {
	p, err := Parse(source)
	if err != nil {
		return nil, err
	}
	var problems yamlfile.Problems
	load := func(ref *fileRef, read func(string) ([]byte, error), use func([]byte) error) {
		if ref == nil {
			return
		}
		if !filepath.IsAbs(ref.path) {
			ref.path = filepath.Join(dir, ref.path)
		}
		content, err := read(ref.path)
		suggestion := "a relative path starts from the policy's folder"
		if err == nil {
			if err, suggestion = use(content), "correct that file"; err != nil {
				err = fmt.Errorf("%s: %w", ref.path, err)
			}
		}
		if err != nil {
			problems = append(problems, yamlfile.Problem{Line: ref.line, Column: ref.column, Message: err.Error(), Suggestion: suggestion})
		}
	}
	load(p.jwksFile, yamlfile.ReadFile, p.Sources.JWT.setJWKS)
	load(p.keyFile, yamlfile.ReadFile, p.Sources.JWT.setPublicKey)
	if p.Lookup != nil {
		load(p.Lookup.file, ReadRows, p.Lookup.SetRows)
	}
	if problems != nil {
		return nil, problems
	}
	return p, nil
}

// setJWKS refuses private keys, since clients are sent the set.
func (j *JWT) setJWKS(content []byte) error {
	var set struct{ Keys []struct{ D, K string } }
	content = bytes.TrimPrefix(content, []byte("\ufeff"))
	if err := json.Unmarshal(content, &set); err != nil || len(set.Keys) == 0 {
		return errors.New(`it is not a JWKS: a JSON object with a list of "keys"`)
	}
	for _, key := range set.Keys {
		if key.D != "" || key.K != "" {
			return errors.New("it holds a private or shared key; give only public ones, or use secret_env")
		}
	}
	j.JWKS = string(content)
	return nil
}

func (j *JWT) setPublicKey(content []byte) error {
	block, _ := pem.Decode(bytes.TrimPrefix(content, []byte("\ufeff")))
	_, err := parsePublicKey(block)
	if err == nil {
		j.PublicKey = string(pem.EncodeToMemory(block)) // whatever else the file holds stays here
	}
	return err
}

// Key is PublicKey, parsed.
func (j *JWT) Key() (any, error) {
	block, _ := pem.Decode([]byte(j.PublicKey))
	return parsePublicKey(block)
}

func parsePublicKey(block *pem.Block) (any, error) {
	switch {
	case block == nil:
	case block.Type == "PUBLIC KEY":
		return x509.ParsePKIXPublicKey(block.Bytes)
	case block.Type == "RSA PUBLIC KEY":
		return x509.ParsePKCS1PublicKey(block.Bytes)
	case block.Type == "CERTIFICATE":
		certificate, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, err
		}
		return certificate.PublicKey, nil
	}
	return nil, errors.New("it does not start with a public key or a certificate in PEM")
}
