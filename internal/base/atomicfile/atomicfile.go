// Package atomicfile writes files atomically, so that neither a reader nor a crash finds one half
// written. Only the owner can read the files and folders that it creates.
package atomicfile

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
)

// Write atomically replaces the file at path with content, and creates its folder if needed. It
// blocks until the data is on disk.
func Write(path string, content []byte) error {
	return Place(path, os.Rename, func(w io.Writer) error {
		_, err := w.Write(content)
		return err
	})
}

// Place calls fill to write a temporary file next to path, syncs that file, and then calls place,
// such as os.Rename, to move it to path. If fill fails, path is left unchanged. Once Place has
// returned nil, the file survives a power cut under its final name.
func Place(path string, place func(from, to string) error, fill func(io.Writer) error) error {
	if err := MakeFolder(filepath.Dir(path)); err != nil {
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
	if err := place(file.Name(), path); err != nil {
		return err
	}
	return SyncFolder(filepath.Dir(path))
}

// MakeFolder creates a folder that only its owner can use, with any missing parents, and syncs them
// so that they survive a power cut. It leaves an existing folder unchanged.
func MakeFolder(path string) error {
	path = filepath.Clean(path)
	parent := filepath.Dir(path)
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) || parent == path {
		return os.MkdirAll(path, 0o700)
	}
	if err := MakeFolder(parent); err != nil {
		return err
	}
	if err := os.MkdirAll(path, 0o700); err != nil {
		return err
	}
	return SyncFolder(parent)
}

// SyncFolder makes the files that were created in a folder, or renamed into it, keep their names
// through a power cut. It does nothing where a folder cannot be synced: on Windows, on some
// network file systems, and in a folder that the user may write but not read.
func SyncFolder(path string) error {
	if runtime.GOOS == "windows" {
		return nil
	}
	folder, err := os.Open(path)
	if errors.Is(err, fs.ErrPermission) {
		return nil
	}
	if err != nil {
		return err
	}
	defer folder.Close()
	err = syncFile(folder)
	if errors.Is(err, syscall.EINVAL) || errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}

// syncFile is a variable so that tests can observe syncs.
var syncFile = (*os.File).Sync
