// Package wholefile writes private files that are never seen, or left by a crash, half written.
package wholefile

import (
	"errors"
	"io"
	"os"
	"path/filepath"
)

// Write replaces the file, and makes its folder if need be.
func Write(path string, content []byte) error {
	return Place(path, os.Rename, func(w io.Writer) error {
		_, err := w.Write(content)
		return err
	})
}

// Place fills a file beside the path, and if that succeeds, gives both to place.
func Place(path string, place func(from, to string) error, fill func(io.Writer) error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	file, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".*")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	if err := errors.Join(fill(file), file.Sync(), file.Close()); err != nil {
		return err
	}
	return place(file.Name(), path)
}
