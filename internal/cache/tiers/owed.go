package tiers

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/weirhq/weir/internal/base/atomicfile"
)

const (
	// journalHeader is the first line of the journal, which is a stored format. Each further line
	// is a quoted key, or a star for the whole cache.
	journalHeader = "weir owed deletes 1\n"
	// If the keys that await a retry exceed maxOwedBytes, a clear of the whole cache replaces their
	// deletes.
	maxOwedBytes = 8 << 20
	retryBatch   = 256
)

// ErrJournal reports that the journal cannot be written, so that a failed delete would be forgotten
// by a restart.
var ErrJournal = errors.New("the journal of deletes cannot be written")

// owedDeletes is the set of deletes that have failed to reach the shared tier and must be retried.
// It is safe for concurrent use.
type owedDeletes struct {
	// journal is the path of the file that keeps the set across restarts, or is empty.
	journal string
	// count is the number of deletes that await a retry, which can be read without the lock. A
	// clear counts as one.
	count atomic.Int64

	mu sync.Mutex
	// keys maps each key that awaits a retry to the serial number of its latest failed delete.
	keys map[string]uint64
	// all is the serial number of the latest failure that a pending clear of the whole cache
	// covers, or 0 if no clear is pending.
	all uint64
	// serial rises with each failure, so that a retry can tell which failures came after it began.
	serial uint64
	bytes  int
	// written is true if the journal has every pending delete and ends in a whole line, so that new
	// ones can be appended.
	written bool
}

// openOwedDeletes returns the deletes that the journal records. The set is empty if there is no
// journal.
func openOwedDeletes(journal string) (*owedDeletes, error) {
	d := &owedDeletes{journal: journal, keys: map[string]uint64{}, serial: 1}
	content, err := os.ReadFile(journal)
	if journal == "" || errors.Is(err, fs.ErrNotExist) {
		return d, nil
	}
	if err != nil {
		return nil, fmt.Errorf("read the journal of deletes: %w", err)
	}
	lines, ok := bytes.CutPrefix(content, []byte(journalHeader))
	if !ok {
		return nil, fmt.Errorf("%s is not a journal of deletes that this release can read", journal)
	}
	for line := range bytes.Lines(lines) {
		key, err := strconv.Unquote(string(bytes.TrimSpace(line)))
		if err == nil {
			d.record(key)
		} else {
			d.all = d.serial // the line is a star, or a key that a crash cut short
		}
	}
	d.recount()
	return d, nil
}

// has reports whether a delete of the key, or a clear of the whole cache, awaits a retry.
func (d *owedDeletes) has(key string) bool {
	if d.count.Load() == 0 {
		return false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.all != 0 || d.keys[key] != 0
}

// record adds a key to the set in memory, and reports whether it is new. The caller must hold d.mu.
func (d *owedDeletes) record(key string) (isNew bool) {
	isNew = d.keys[key] == 0
	if isNew {
		d.bytes += len(key) + 16
	}
	d.keys[key] = d.serial
	return isNew
}

func (d *owedDeletes) recount() { d.count.Store(int64(len(d.keys)) + int64(min(d.all, 1))) }

// add records that the deletes of the keys have failed, and updates the journal.
func (d *owedDeletes) add(keys []string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	defer d.recount()
	d.serial++
	var lines []byte
	for _, key := range keys {
		if d.all != 0 {
			d.all = d.serial
		} else if d.record(key) {
			lines = append(strconv.AppendQuote(lines, key), '\n')
		}
	}
	if d.bytes > maxOwedBytes {
		d.oweClear()
	}
	return d.save(lines)
}

// addAll records that a clear has failed, and updates the journal.
func (d *owedDeletes) addAll() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	defer d.recount()
	d.serial++
	d.oweClear()
	return d.save(nil)
}

// oweClear replaces all pending deletes by one pending clear of the whole cache. The caller must
// hold d.mu.
func (d *owedDeletes) oweClear() {
	d.all = d.serial
	d.keys = map[string]uint64{}
	d.bytes = 0
	d.written = false
}

// save appends the added lines to the journal, or rewrites the journal if it is not up to date. The
// caller must hold d.mu.
func (d *owedDeletes) save(added []byte) (err error) {
	switch {
	case d.journal == "" || d.written && added == nil:
		return nil
	case d.written:
		var file *os.File
		file, err = os.OpenFile(d.journal, os.O_WRONLY|os.O_APPEND, 0)
		if err == nil {
			_, err = file.Write(added)
			err = errors.Join(err, file.Sync(), file.Close())
		}
	default:
		content := []byte(journalHeader)
		if d.all != 0 {
			content = append(content, "*\n"...)
		}
		for key := range d.keys {
			content = append(strconv.AppendQuote(content, key), '\n')
		}
		err = atomicfile.Write(d.journal, content)
	}
	d.written = err == nil
	if err != nil {
		return fmt.Errorf("%w: %w", ErrJournal, err)
	}
	return nil
}

// retry attempts the failed deletes again, and stops at the first failure. It first calls remove
// with no keys, to check that the shared tier is reachable.
func (d *owedDeletes) retry(remove func([]string) error, removeAll func() error) {
	if d.count.Load() == 0 || remove(nil) != nil {
		return
	}
	d.mu.Lock()
	upTo := d.serial
	all := d.all != 0
	keys := slices.Collect(maps.Keys(d.keys))
	d.mu.Unlock()
	if all && removeAll() != nil {
		return
	}
	paid := 0
	for batch := range slices.Chunk(keys, retryBatch) {
		if remove(batch) != nil {
			break
		}
		paid += len(batch)
	}
	if all || paid > 0 {
		d.markDone(keys[:paid], all, upTo)
	}
}

// markDone removes the keys, and the clear if all is true, from the set. It keeps any that have
// failed again since the serial number upTo.
func (d *owedDeletes) markDone(keys []string, all bool, upTo uint64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if all && d.all <= upTo {
		d.all = 0
	}
	for _, key := range keys {
		if serial := d.keys[key]; serial != 0 && serial <= upTo {
			delete(d.keys, key)
			d.bytes -= len(key) + 16
		}
	}
	d.recount()
	// Errors are ignored below, since an outdated journal only causes some keys to be deleted
	// again.
	d.written = false
	if d.count.Load() > 0 {
		_ = d.save(nil)
	} else if d.journal != "" {
		_ = os.Remove(d.journal)
	}
}
