package memory

import (
	"bufio"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"
)

// minRewrite keeps a small snapshot from being rewritten all the time.
const minRewrite = 1 << 20

// snapshot keeps a store in one file: all counters, then a frame of changes for
// each save. It is rewritten when the changes outweigh the counters.
type snapshot struct {
	store *Store
	path  string
	lock  *flock.Flock
	// file is nil when the next save must rewrite it.
	file       *os.File
	size, base int
}

// restore loads the file into s, and returns the clock of its last save.
func restore(s *Store, path string) (sn *snapshot, savedAt int64, err error) {
	sn = &snapshot{store: s, path: path, lock: flock.New(path + ".lock")}
	locked, err := sn.lock.TryLock()
	if err != nil {
		return nil, 0, fmt.Errorf("lock the counter snapshot: %w", err)
	}
	if !locked {
		return nil, 0, fmt.Errorf("another process is using %s; give each node its own data dir", path)
	}
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return sn, 0, nil
	}
	if err == nil {
		savedAt, err = s.decodeSnapshot(data)
	}
	if err != nil {
		err = fmt.Errorf("read %s: %w; move the file away to start with empty counters", path, err)
		return nil, 0, errors.Join(err, sn.lock.Unlock())
	}
	return sn, savedAt, nil
}

func (sn *snapshot) save() (err error) {
	condensed := sn.store.spent.takeUnsaved()
	if sn.store.needsRewrite.Swap(false) || sn.file == nil || sn.size > 2*sn.base+minRewrite {
		err = sn.rewrite()
	} else {
		err = sn.appendChanges(condensed)
	}
	if err != nil {
		// The file may end in part of a frame, and the changes are no longer marked.
		return errors.Join(fmt.Errorf("save counters: %w", err), sn.closeFile())
	}
	return nil
}

// appendChanges takes tickets after counters, so that a crash never keeps a
// refund while it forgets that the ticket was finished. Condensed counters come first,
// since a counter's own record replaces its condensed one.
func (sn *snapshot) appendChanges(condensed []byte) error {
	var tickets []byte
	counters := condensed
	for i := range sn.store.shards {
		counters = sn.store.shards[i].appendSlots(counters, func(s *slot) bool {
			return s.flags&flagUnsaved != 0 && s.table != ticketTable
		}, onlyIfUnsaved)
	}
	for i := range sn.store.shards {
		tickets = sn.store.shards[i].appendSlots(tickets, func(s *slot) bool {
			return s.flags&flagUnsaved != 0 && s.table == ticketTable
		}, onlyIfUnsaved)
	}
	if len(counters)+len(tickets) == 0 {
		return nil
	}
	n, err := sn.file.Write(frame(sn.store.clock(), append(counters, tickets...)))
	if err != nil {
		return err
	}
	sn.size += n
	return sn.file.Sync()
}

func (sn *snapshot) rewrite() error {
	if err := sn.closeFile(); err != nil {
		return err
	}
	file, err := os.OpenFile(sn.path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	// A bufio.Writer keeps its first error for Flush.
	w := bufio.NewWriter(file)
	size, _ := w.WriteString(snapshotHeader)
	var records []byte
	for i := range sn.store.shards {
		now := sn.store.clock()
		records = sn.store.shards[i].appendSlots(records[:0], func(s *slot) bool { return s.state.Expires() > now }, always)
		if len(records) > 0 {
			n, _ := w.Write(frame(now, records))
			size += n
		}
	}
	now := sn.store.clock()
	if records = sn.store.spent.records(now); len(records) > 0 {
		n, _ := w.Write(frame(now, records))
		size += n
	}
	if err := errors.Join(w.Flush(), file.Sync(), file.Close()); err != nil {
		return err
	}
	if err := os.Rename(file.Name(), sn.path); err != nil {
		return err
	}
	syncFolder(filepath.Dir(sn.path))
	sn.size, sn.base = size, size
	sn.file, err = os.OpenFile(sn.path, os.O_WRONLY|os.O_APPEND, 0)
	return err
}

// syncFolder makes a rename survive a power cut, on the systems that can.
func syncFolder(path string) {
	if folder, err := os.Open(path); err == nil {
		_ = folder.Sync()
		_ = folder.Close()
	}
}

func (sn *snapshot) closeFile() error {
	file := sn.file
	if sn.file = nil; file == nil {
		return nil
	}
	return file.Close()
}

func (sn *snapshot) close() error {
	// A rewrite leaves out the evicted counters, which the next start would have to evict again.
	if sn.store.Evictions() != (Evictions{}) {
		sn.store.needsRewrite.Store(true)
	}
	return errors.Join(sn.save(), sn.closeFile(), sn.lock.Unlock())
}
