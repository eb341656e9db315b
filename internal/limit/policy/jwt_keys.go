package policy

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"

	"github.com/MicahParks/jwkset"

	"github.com/weirhq/weir/internal/base/utf8text"
)

// KeySet is the result of reading a JWKS.
type KeySet struct {
	// Keys has the keys that can verify a token's signature.
	Keys []jwkset.JWK
	// Skipped has a sentence for each unusable key, which says why the key cannot be used.
	Skipped []string
	// hasSecret says that some key is private or shared.
	hasSecret bool
}

// ReadKeySet parses a JWKS, and skips each key that cannot verify a signature, as RFC 7517 section
// 5 asks. A set with no usable key is not an error, since it must still withdraw the keys of the
// set before it.
func ReadKeySet(content []byte) (KeySet, error) {
	var set KeySet
	var document struct{ Keys []json.RawMessage }
	text, err := decodeText(content)
	if err != nil || json.Unmarshal(bytes.TrimSpace(text), &document) != nil || document.Keys == nil {
		return set, errors.New(`it is not a JWKS: a JSON object with a list of "keys"`)
	}
	for i, raw := range document.Keys {
		var about struct{ Kid, Kty, Crv, D, K any }
		_ = json.Unmarshal(raw, &about) // readKey refuses a key that is not an object.
		set.hasSecret = set.hasSecret || isSet(about.D) || isSet(about.K)
		key, err := readKey(raw)
		if err != nil {
			described := describeKey(about.Kid, about.Kty, about.Crv)
			set.Skipped = append(set.Skipped, fmt.Sprintf("key %d (%s) is skipped: %v", i+1, described, err))
			continue
		}
		set.Keys = append(set.Keys, key)
	}
	return set, nil
}

func isSet(member any) bool { return member != nil && member != "" }

func describeKey(kid, kty, crv any) string {
	text := func(member any) string {
		s, _ := member.(string)
		return fmt.Sprintf("%.64q", s)
	}
	return "kid " + text(kid) + ", kty " + text(kty) + textIf(crv != nil, ", crv "+text(crv))
}

func readKey(raw json.RawMessage) (jwkset.JWK, error) {
	key, err := jwkset.NewJWKFromRawJSON(raw, jwkset.JWKMarshalOptions{}, jwkset.JWKValidateOptions{})
	if err != nil {
		return key, errors.New("it is malformed, or its type or curve is not supported")
	}
	switch key.Key().(type) {
	case *rsa.PublicKey, *ecdsa.PublicKey, ed25519.PublicKey:
		// An encryption key may have the same id as a signing key, and would hide that key.
		if key.Marshal().USE == jwkset.UseEnc {
			return key, errors.New("it is for encryption")
		}
		return key, nil
	}
	return key, errors.New("its type cannot verify a signature")
}

// Warnings describes up to ten skipped keys, and adds a warning if no usable key is left.
func (s KeySet) Warnings() []string {
	const listed = 10
	warnings := append([]string{}, s.Skipped[:min(len(s.Skipped), listed)]...)
	if len(s.Keys) == 0 {
		warnings = append(warnings, "the JWKS has no usable key, so every JWT is refused")
	}
	return warnings
}

// setJWKS checks and keeps a JWKS. It refuses private and shared keys, since the set is sent to
// clients.
func (j *JWT) setJWKS(content []byte) (warnings []string, err error) {
	set, err := ReadKeySet(content)
	if err != nil {
		return nil, err
	}
	if set.hasSecret {
		return nil, errors.New("it holds a private or shared key; give only public ones, or use secret_env")
	}
	text, _ := decodeText(content) // ReadKeySet has already decoded the same content.
	j.JWKS = string(text)
	return set.Warnings(), nil
}

// setPublicKey checks that content starts with a public key or a certificate in PEM, and keeps that
// block.
func (j *JWT) setPublicKey(content []byte) error {
	block, _ := pem.Decode(utf8text.TrimBOM(content))
	_, err := parsePublicKey(block)
	if err == nil {
		// Keep only the first block. The rest of the file must not be sent to clients.
		j.PublicKey = string(pem.EncodeToMemory(block))
	}
	return err
}

// Key parses PublicKey, and returns the key that verifies tokens.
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
