package failover

import (
	"errors"
	"fmt"
	"iter"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/base/journal"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/storestack"
)

// These files in the data dir let a node restart during an outage, and go on as if it had not.
// They are stored formats.
const (
	// emergencyName is the memory store's snapshot of the emergency counters.
	emergencyName = "emergency.snapshot"

	// debtsName is a journal of debts, in which a counter's later record replaces its earlier ones.
	debtsName   = "debts.journal"
	debtsHeader = "weir debts 1\n"

	// lastSeenName is a journal that is always written whole. A frame's Stamp field gives the
	// frame's kind.
	lastSeenName   = "last-seen.journal"
	lastSeenHeader = "weir last seen 1\n"
)

// These are the kinds of frame in the last-seen journal.
const (
	// A remainingFrame has the entries of one shard of lastSeen.
	remainingFrame = 1
	// A familyFrame lists the tables that one limit has had, as a name and a value of
	// carry.Store.Known.
	familyFrame = 2
	// An outageFrame has no records, and says that the store was down when the file was written.
	outageFrame = 3
)

const (
	saveEvery = time.Second
	// saveLastSeenEvery is how often the last-seen journal is rewritten during an outage. The file
	// is large, so at other times only a stop, a new table or a change in the store's health
	// rewrites it.
	saveLastSeenEvery = 10 * time.Second
)

// files saves the debts and the last-seen cache in the data dir. It saves nothing until open has
// succeeded.
type files struct {
	stores   *storestack.Stack
	debts    *debts
	lastSeen *lastSeen
	onError  func(error)
	gate     *journal.Gate
	// savingDebts lets only one save of the debts run at a time.
	savingDebts sync.Mutex

	// Once the manager runs, only Manager.Maintain and Manager.Close use the remaining fields.
	lastSeenFile             *journal.File
	savedAt, lastSeenSavedAt time.Time
	// families and savedInOutage mirror what the last-seen journal on disk says.
	families      map[string][]byte
	savedInOutage bool
}

// open loads both journals from dir, and keeps them open for saving.
func (f *files) open(dir string) error {
	families := map[string][]byte{}
	readLastSeen := func(frame journal.Frame) bool {
		r := binenc.NewReader(frame.Records)
		switch frame.Stamp {
		case familyFrame:
			name := string(r.Text())
			families[name] = slices.Clone(r.Text())
		case outageFrame:
			f.savedInOutage = true
		default:
			f.lastSeen.readShard(r)
		}
		return !r.Failed()
	}
	var unpacker store.Unpacker
	readDebts := func(frame journal.Frame) bool {
		return f.debts.read(binenc.NewReader(frame.Records), &unpacker)
	}
	lastSeenFile, lastSeenErr := journal.Open(filepath.Join(dir, lastSeenName), lastSeenHeader, readLastSeen)
	debtsFile, debtsErr := journal.Open(filepath.Join(dir, debtsName), debtsHeader, readDebts)
	if err := errors.Join(lastSeenErr, debtsErr); err != nil {
		return fmt.Errorf("%w; move the file away to start without what it held", err)
	}
	lastSeenFile.Gate = f.gate
	debtsFile.Gate = f.gate
	f.stores.Carry.Learn(families)
	f.lastSeenFile = lastSeenFile
	f.families = families
	f.debts.file = debtsFile
	f.saveDebts()
	return nil
}

// report passes the error of a save, if there is one, to Options.OnSaveError.
func (f *files) report(what string, err error) {
	if err != nil && f.onError != nil {
		f.onError(fmt.Errorf("save %s: %w", what, err))
	}
}

// saveIfDue runs at most once in saveEvery. It syncs the debts to disk, and rewrites the last-seen
// journal if it is stale.
func (f *files) saveIfDue(isInOutage bool) {
	if f.lastSeenFile == nil || !f.gate.IsOpen() || time.Since(f.savedAt) < saveEvery {
		return
	}
	f.savedAt = time.Now()
	f.saveDebts()
	hasNewFamilies := f.stores.TakeTablesChanged() && !maps.EqualFunc(f.families, f.stores.Carry.Known(), slices.Equal)
	isDown := f.stores.Down() != nil
	isOld := isInOutage && time.Since(f.lastSeenSavedAt) >= saveLastSeenEvery
	if hasNewFamilies || isDown != f.savedInOutage || isOld {
		f.saveLastSeen()
	}
}

// close saves both journals a last time, and closes them.
func (f *files) close() {
	if f.lastSeenFile == nil {
		return
	}
	f.saveLastSeen()
	f.saveDebts()
	f.report("what is owed to the store", f.debts.closeFile())
}

// saveLastSeen rewrites the whole last-seen journal.
func (f *files) saveLastSeen() {
	families := f.stores.Carry.Known()
	isDown := f.stores.Down() != nil
	frames := func(yield func(journal.Frame) bool) {
		if isDown && !yield(journal.Frame{Stamp: outageFrame}) {
			return
		}
		for name, text := range families {
			if !yield(journal.Frame{Stamp: familyFrame, Records: binenc.Text(binenc.Text(nil, name), text)}) {
				return
			}
		}
		for shard := range seenShards {
			if !yield(journal.Frame{Stamp: remainingFrame, Records: f.lastSeen.appendShard(nil, shard)}) {
				return
			}
		}
	}
	err := f.lastSeenFile.Save(func(bool) iter.Seq[journal.Frame] { return frames })
	// Closing the journal makes its next save rewrite the whole file too, instead of appending.
	err = errors.Join(err, f.lastSeenFile.Close())
	if err == nil {
		f.lastSeenSavedAt = time.Now()
		f.families = families
		f.savedInOutage = isDown
	}
	f.report("what the store last said", err)
}

// appendShard appends the records of a remainingFrame: the seed of the cache's hash, and then the
// shard's entries.
func (s *lastSeen) appendShard(b []byte, shard int) []byte {
	sh := &s.shards[shard]
	sh.Lock()
	defer sh.Unlock()
	b = binenc.Ints(b, int64(s.seed))
	for _, cell := range sh.cells {
		if !cell.isFree() {
			b = binenc.Ints(b, int64(cell.hash), cell.left, cell.at, cell.until)
		}
	}
	return b
}

// readShard loads what appendShard wrote.
func (s *lastSeen) readShard(r *binenc.Reader) {
	s.seed = uint64(r.Int())
	for r.More() {
		hash := uint64(r.Int())
		s.shards[hash%seenShards].put(hash, cachedRemaining{left: r.Int(), at: r.Int(), until: r.Int()})
	}
}

// saveDebts syncs the journal of debts to disk. Each change has already been appended to the
// journal, so saveDebts supplies records only when the journal asks to be rewritten whole.
func (f *files) saveDebts() {
	ds := f.debts
	if ds.file == nil {
		return
	}
	f.savingDebts.Lock()
	defer f.savingDebts.Unlock()
	err := ds.file.SaveUnder(&ds.mu, func(all bool) iter.Seq[journal.Frame] {
		if !all {
			return slices.Values([]journal.Frame(nil))
		}
		var records []byte
		for _, d := range ds.byName {
			records = d.appendRecord(records)
		}
		return slices.Values([]journal.Frame{{Records: records}})
	})
	f.report("what is owed to the store", err)
}

func (ds *debts) closeFile() error {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	return ds.file.Close()
}

// appendRecord appends the debt's record in the journal of debts.
func (d *debt) appendRecord(b []byte) []byte {
	return binenc.Ints(d.charge.Pack(b), d.ends, d.open, d.unsure, d.sending, d.sendID)
}

// read loads the records of one frame, and reports whether all of them were well formed.
func (ds *debts) read(r *binenc.Reader, unpacker *store.Unpacker) bool {
	for r.More() {
		charge, ok := unpacker.Charge(r)
		saved := debt{charge: charge, ends: r.Int(), open: r.Int(), unsure: r.Int(), sending: r.Int(), sendID: r.Int()}
		if !ok || r.Failed() {
			return false
		}
		d := ds.get(&charge, 0)
		*d = saved
		ds.forgetIfEmpty(d)
	}
	return true
}
