// Package nodefile keeps, in a node's data dir, what lets commands on the same
// machine reach the node.
package nodefile

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/weirhq/weir/internal/token"
	"github.com/weirhq/weir/internal/wholefile"
)

const (
	tokenName   = "admin-token"
	addressName = "admin-url"
)

// Dir is a data dir.
type Dir string

// TokenPath is where the admin token is kept.
func (d Dir) TokenPath() string { return filepath.Join(string(d), tokenName) }

// Token is the stored admin token.
func (d Dir) Token() (string, error) { return d.read(tokenName) }

// Address is the admin URL of the node that started last.
func (d Dir) Address() (string, error) { return d.read(addressName) }

// SetAddress records the admin URL.
func (d Dir) SetAddress(url string) error { return d.write(addressName, url, os.Rename) }

// EnsureToken returns the admin token, and whether this call made it.
func (d Dir) EnsureToken() (secret string, created bool, err error) {
	if secret, err = d.Token(); !errors.Is(err, fs.ErrNotExist) {
		return secret, false, err
	}
	// A link fails if the file exists, so nodes that start together agree.
	if err = d.write(tokenName, token.New(), os.Link); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", false, err
	}
	created = err == nil
	secret, err = d.Token()
	return secret, created, err
}

func (d Dir) read(name string) (string, error) {
	path := filepath.Join(string(d), name)
	content, err := os.ReadFile(path)
	text := strings.TrimSpace(string(content))
	if err == nil && text == "" {
		err = fmt.Errorf("%s is empty; delete it, and the node writes it anew", path)
	}
	return text, err
}

func (d Dir) write(name, text string, place func(from, to string) error) error {
	return wholefile.Place(filepath.Join(string(d), name), place, func(w io.Writer) error {
		_, err := fmt.Fprintln(w, text)
		return err
	})
}
