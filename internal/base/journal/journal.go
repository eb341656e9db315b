// Package journal persists a process's state in one file. The file holds the full state, followed
// by a frame for each later change. It is rewritten when the changes outgrow the state.
//
// frame.go defines the format, and journal.go opens and writes the file.
package journal

import (
	"bufio"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/weirhq/weir/internal/base/atomicfile"
)

// minRewrite is the growth in bytes that is always allowed before a rewrite, so that a small file
// is not rewritten constantly.
const minRewrite = 1 << 20

var errNeedsRewrite = errors.New("the file has yet to be written whole")

// Gate makes saves do nothing until it is opened, so that a process that fails to start leaves its
// files unchanged. The zero Gate is closed. A Gate is safe for concurrent use.
type Gate struct{ isOpen atomic.Bool }

// Open lets saves through from now on.
func (g *Gate) Open() { g.isOpen.Store(true) }

// IsOpen reports whether saves may write. A nil Gate is always open.
func (g *Gate) IsOpen() bool { return g == nil || g.isOpen.Load() }

// File is one journal. It is not safe for concurrent use.
type File struct {
	// Gate, if set and closed, makes Save return nil without writing.
	Gate *Gate

	path, header string
	// file is nil until the first rewrite, and after any failure.
	file *os.File
	size int
	// rewrittenSize is the size of the file just after the last rewrite.
	rewrittenSize int
	unsynced      bool
}

// Open returns the journal at path. If the file exists, Open passes each frame to read, as Decode
// does. It writes nothing, so it works on a full disk.
func Open(path, header string, read func(Frame) bool) (*File, error) {
	content, err := os.ReadFile(path)
	if err == nil {
		err = Decode(content, header, read)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	return &File{path: path, header: header}, nil
}

// Save appends frames(false), which must yield the changes since the last save, and syncs the file.
// It replaces the file with frames(true), the full state, in three cases: on the first save, after
// a failure, and once the file has grown to about twice its size at the last rewrite.
func (f *File) Save(frames func(all bool) iter.Seq[Frame]) error {
	return f.SaveUnder(new(sync.Mutex), frames)
}

// SaveUnder is like Save, for a file on which other goroutines call Append while holding lock. It
// acquires lock, but releases it while it syncs the appended frames. Only one save may run at a
// time.
func (f *File) SaveUnder(lock sync.Locker, frames func(all bool) iter.Seq[Frame]) error {
	if !f.Gate.IsOpen() {
		return nil
	}
	lock.Lock()
	defer lock.Unlock()
	if f.file == nil || f.size > 2*f.rewrittenSize+minRewrite {
		return f.rewrite(frames(true))
	}
	for frame := range frames(false) {
		if err := f.Append(frame); err != nil {
			return err
		}
	}
	if !f.unsynced {
		return nil
	}
	file := f.file
	f.unsynced = false
	lock.Unlock()
	err := file.Sync()
	lock.Lock()
	return f.closeOnError(err)
}

// Append writes a frame without syncing. The frame survives a crash of the process at once, and a
// power cut after the next Save. Append fails unless the last Save succeeded.
func (f *File) Append(frame Frame) error {
	if f.file == nil {
		return errNeedsRewrite
	}
	n, err := f.file.Write(frame.Encode())
	f.size += n
	f.unsynced = true
	return f.closeOnError(err)
}

// closeOnError closes the file if err is not nil, since it may now end in part of a frame. The next
// save then rewrites it.
func (f *File) closeOnError(err error) error {
	if err == nil {
		return nil
	}
	return errors.Join(err, f.Close())
}

// rewrite atomically replaces the file with frames, and reopens it for appending.
func (f *File) rewrite(frames iter.Seq[Frame]) error {
	if err := f.Close(); err != nil {
		return err
	}
	// The temporary file has a fixed name, so that crashes leave at most one behind.
	next, err := os.OpenFile(f.path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer os.Remove(next.Name())
	// A bufio.Writer keeps its first error for Flush.
	w := bufio.NewWriter(next)
	size, _ := w.WriteString(f.header)
	for frame := range frames {
		n, _ := w.Write(frame.Encode())
		size += n
	}
	if err := errors.Join(w.Flush(), next.Sync(), next.Close()); err != nil {
		return err
	}
	if err := os.Rename(next.Name(), f.path); err != nil {
		return err
	}
	if err := atomicfile.SyncFolder(filepath.Dir(f.path)); err != nil {
		return err
	}
	f.size = size
	f.rewrittenSize = size
	f.file, err = os.OpenFile(f.path, os.O_WRONLY|os.O_APPEND, 0)
	return err
}

// Close closes the file without syncing it. A later Save rewrites and reopens it.
func (f *File) Close() error {
	if f.file == nil {
		return nil
	}
	file := f.file
	f.file = nil
	return file.Close()
}
