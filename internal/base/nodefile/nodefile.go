// Package nodefile manages a node's data dir. lock.go makes sure that only one process uses the
// folder. nodefile.go stores the admin URL and token there, so that commands on the same machine
// can reach the node.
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

// Dir is the path of a node's data dir.
type Dir string

// TokenPath returns the path of the file that holds the admin token.
func (d Dir) TokenPath() string { return filepath.Join(string(d), tokenName) }

// Token returns the stored admin token. It fails if the file is missing or empty.
func (d Dir) Token() (string, error) { return d.read(tokenName) }

// Address returns the admin URL of the last node that started in this folder. It fails if the file
// is missing or empty.
func (d Dir) Address() (string, error) { return d.read(addressName) }

// SetAddress stores the admin URL. It works even on a full disk if an address is already stored.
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

// SetToken stores the admin token in a file that only its owner can read.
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

// overwrite rewrites an existing file in place. That reuses the file's disk block, so it works on a
// disk that is too full for a new file.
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
