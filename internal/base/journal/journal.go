// Package journal keeps a process's state in one file: all of it, and then a frame for each
// change. The file is written anew when the changes outweigh the state.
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

// minRewrite keeps a small file from being rewritten all the time.
const minRewrite = 1 << 20

var errNeedsRewrite = errors.New("the file has yet to be written whole")

// Gate holds back the saves of some files until it is opened, so that a process which fails to
// start leaves them as they were. The zero Gate is closed.
type Gate struct{ isOpen atomic.Bool }

// Open lets saves through from now on.
func (g *Gate) Open() { g.isOpen.Store(true) }

// IsOpen is also true of a nil Gate.
func (g *Gate) IsOpen() bool { return g == nil || g.isOpen.Load() }

// File is one journal. It is not safe for concurrent use.
type File struct {
	// Gate, if set, decides whether a save writes anything.
	Gate *Gate

	path, header string
	// file is nil until the first rewrite, and after any failure.
	file *os.File
	// base is the size after the last rewrite.
	size, base int
	unsynced   bool
}

// Open reads the file as Decode does, if it exists. It writes nothing, so it works on a full disk.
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

// Save appends the frames of what has changed, and syncs the file. At first, after a failure, and
// once the file has grown to twice its state, it asks for all frames and replaces the file.
func (f *File) Save(frames func(all bool) iter.Seq[Frame]) error {
	return f.SaveUnder(new(sync.Mutex), frames)
}

// SaveUnder is Save for a file that others Append to under that lock. It takes the lock, and lets
// go of it while it syncs the appended frames. Only one save may run at a time.
func (f *File) SaveUnder(lock sync.Locker, frames func(all bool) iter.Seq[Frame]) error {
	if !f.Gate.IsOpen() {
		return nil
	}
	lock.Lock()
	defer lock.Unlock()
	if f.file == nil || f.size > 2*f.base+minRewrite {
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
	return f.closeAfter(err)
}

// Append adds a frame, which then survives the process, and after the next Save a power cut too.
// It fails unless the last Save succeeded.
func (f *File) Append(frame Frame) error {
	if f.file == nil {
		return errNeedsRewrite
	}
	n, err := f.file.Write(frame.Encode())
	f.size += n
	f.unsynced = true
	return f.closeAfter(err)
}

// closeAfter gives up a file that may end in part of a frame.
func (f *File) closeAfter(err error) error {
	if err == nil {
		return nil
	}
	return errors.Join(err, f.Close())
}

func (f *File) rewrite(frames iter.Seq[Frame]) error {
	if err := f.Close(); err != nil {
		return err
	}
	// The name is always the same, so that a crash leaves at most one such file behind.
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
	f.size, f.base = size, size
	f.file, err = os.OpenFile(f.path, os.O_WRONLY|os.O_APPEND, 0)
	return err
}

// Close closes the file without syncing it. A Save opens it again.
func (f *File) Close() error {
	if f.file == nil {
		return nil
	}
	file := f.file
	f.file = nil
	return file.Close()
}
