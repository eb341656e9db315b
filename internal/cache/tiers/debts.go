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
	// The journal is stored data: this line, and then a quoted key or a star on each.
	journalHeader = "weir owed deletes 1\n"
	// Beyond maxOwedBytes of keys, the whole cache is owed a clearing.
	maxOwedBytes = 8 << 20
	repayBatch   = 256
)

// ErrJournal says that a failed delete would not outlast a restart.
var ErrJournal = errors.New("the journal of deletes cannot be written")

// debts are the deletes that have yet to reach the shared level.
type debts struct {
	journal string
	count   atomic.Int64

	mu sync.Mutex
	// Each debt has the serial of its latest failure, and all has 0 for none.
	keys        map[string]uint64
	all, serial uint64
	bytes       int
	// written says that the journal has every debt, and ends in a whole line.
	written bool
}

func openDebts(journal string) (*debts, error) {
	d := &debts{journal: journal, keys: map[string]uint64{}, serial: 1}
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
		if key, err := strconv.Unquote(string(bytes.TrimSpace(line))); err == nil {
			d.note(key)
		} else {
			d.all = d.serial // a star, or a key that a crash cut short
		}
	}
	d.recount()
	return d, nil
}

func (d *debts) has(key string) bool {
	if d.count.Load() == 0 {
		return false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.all != 0 || d.keys[key] != 0
}

func (d *debts) note(key string) (isNew bool) {
	isNew = d.keys[key] == 0
	if isNew {
		d.bytes += len(key) + 16
	}
	d.keys[key] = d.serial
	return isNew
}

func (d *debts) recount() { d.count.Store(int64(len(d.keys)) + int64(min(d.all, 1))) }

func (d *debts) add(keys []string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	defer d.recount()
	d.serial++
	var lines []byte
	for _, key := range keys {
		if d.all != 0 {
			d.all = d.serial
		} else if d.note(key) {
			lines = append(strconv.AppendQuote(lines, key), '\n')
		}
	}
	if d.bytes > maxOwedBytes {
		d.oweAll()
	}
	return d.save(lines)
}

func (d *debts) addAll() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	defer d.recount()
	d.serial++
	d.oweAll()
	return d.save(nil)
}

func (d *debts) oweAll() {
	d.all = d.serial
	d.keys = map[string]uint64{}
	d.bytes = 0
	d.written = false
}

func (d *debts) save(added []byte) (err error) {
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

// repay stops at the first failure.
func (d *debts) repay(remove func([]string) error, removeAll func() error) {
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
	for batch := range slices.Chunk(keys, repayBatch) {
		if remove(batch) != nil {
			break
		}
		paid += len(batch)
	}
	if all || paid > 0 {
		d.forgive(keys[:paid], all, upTo)
	}
}

// forgive keeps what has failed again since that serial.
func (d *debts) forgive(keys []string, all bool, upTo uint64) {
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
	// A journal that stays as it was only has some keys deleted again.
	d.recount()
	d.written = false
	if d.count.Load() > 0 {
		_ = d.save(nil)
	} else if d.journal != "" {
		_ = os.Remove(d.journal)
	}
}
