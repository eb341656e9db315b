// Package nodefile gives a node's data dir one owner, and keeps there what lets commands on the
// same machine reach the node.
package nodefile

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/weirhq/weir/internal/base/atomicfile"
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

// SetAddress records the admin URL. It needs no room on the disk if an address is there already.
func (d Dir) SetAddress(url string) error {
	if stored, _ := d.Address(); stored == url {
		return nil
	}
	err := d.write(addressName, url)
	if err != nil && d.overwrite(addressName, url) == nil {
		return nil
	}
	return err
}

// SetToken stores the admin token.
func (d Dir) SetToken(secret string) error { return d.write(tokenName, secret) }

func (d Dir) read(name string) (string, error) {
	path := filepath.Join(string(d), name)
	content, err := os.ReadFile(path)
	text := strings.TrimSpace(string(content))
	if err == nil && text == "" {
		err = fmt.Errorf("%s is empty; delete it, and the node writes it anew", path)
	}
	return text, err
}

func (d Dir) write(name, text string) error {
	return atomicfile.Write(filepath.Join(string(d), name), []byte(text+"\n"))
}

// overwrite reuses the block that a file has, where a full disk has none for a new file.
func (d Dir) overwrite(name, text string) error {
	file, err := os.OpenFile(filepath.Join(string(d), name), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	size, err := file.WriteString(text + "\n")
	if err == nil {
		err = file.Truncate(int64(size))
	}
	return errors.Join(err, file.Sync(), file.Close())
}
