package engine

import (
	"errors"
	"fmt"
	"iter"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/base/journal"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

// These files of the data dir let a node restart in an outage, and go on as if it had not.
const (
	emergencyName = "emergency.snapshot"

	// A later record of a debt replaces an earlier one.
	debtsName, debtsHeader = "debts.journal", "weir debts 1\n"

	// That file is always written whole. A frame's stamp says what it has.
	seenName, seenHeader        = "last-seen.journal", "weir last seen 1\n"
	sightingsFrame, familyFrame = 1, 2
	// An outageFrame has no records, and says that the store was down when the file was written.
	outageFrame = 3
)

const (
	saveEvery = time.Second
	// Sightings are many, so they are saved only at a stop and this often in an outage.
	saveSightingsEvery = 10 * time.Second
)

// kept is the engine's files. Its zero value is for an engine with no data dir.
type kept struct {
	onError func(error)
	gate    *journal.Gate
	// saving lets one save of the debts run at a time.
	saving sync.Mutex

	// The rest is the upkeep's.
	seen                    *journal.File
	savedAt, sightingsSaved time.Time
	families                map[string][]byte
	savedInOutage           bool
}

// openFallback leaves the engine with a fallback even after an error, but then with no files.
func (e *Engine) openFallback(options Options) error {
	f := &fallback{
		ramp: ramp{length: options.Ramp, homesFailed: map[string]time.Time{}},
		kept: kept{onError: options.OnSaveError, gate: options.SaveGate},
	}
	f.seen.seed = rand.Uint64()
	e.fallback = f
	local := memory.Options{MaxKeys: options.MaxKeys, Clock: options.Clock}
	var err error
	if dir := options.DataDir; dir != "" {
		withFile := local
		withFile.Snapshot = filepath.Join(dir, emergencyName)
		withFile.OnSaveError = options.OnSaveError
		withFile.SaveGate = options.SaveGate
		f.local, err = memory.Open(withFile)
		if err == nil {
			return e.openJournals(dir, options.SaveGate)
		}
	}
	f.local, _ = memory.Open(local) // only a snapshot can fail
	return err
}

func (e *Engine) openJournals(dir string, gate *journal.Gate) error {
	f := e.fallback
	families := map[string][]byte{}
	seen, seenErr := journal.Open(filepath.Join(dir, seenName), seenHeader, func(frame journal.Frame) bool {
		r := binenc.NewReader(frame.Records)
		switch frame.Stamp {
		case familyFrame:
			name := string(r.Text())
			families[name] = slices.Clone(r.Text())
		case outageFrame:
			f.kept.savedInOutage = true
		default:
			f.seen.read(r)
		}
		return !r.Failed()
	})
	owed, owedErr := journal.Open(filepath.Join(dir, debtsName), debtsHeader, func(frame journal.Frame) bool {
		return f.owed.read(binenc.NewReader(frame.Records), &e.unpacker)
	})
	if err := errors.Join(seenErr, owedErr); err != nil {
		return fmt.Errorf("%w; move the file away to start without what it held", err)
	}
	seen.Gate = gate
	owed.Gate = gate
	e.carry.Learn(families)
	f.kept.seen = seen
	f.kept.families = families
	f.owed.file = owed
	f.saveDebts()
	return nil
}

// BeginSaving must come between the opening of Options.SaveGate and the first decision, so that
// every debt is written before its answer.
func (e *Engine) BeginSaving() {
	if e.fallback != nil {
		e.fallback.saveDebts()
	}
}

func (k *kept) report(what string, err error) {
	if err != nil && k.onError != nil {
		k.onError(fmt.Errorf("save %s: %w", what, err))
	}
}

func (e *Engine) saveWhatIsDue() {
	f := e.fallback
	k := &e.fallback.kept
	if k.seen == nil || !k.gate.IsOpen() || time.Since(k.savedAt) < saveEvery {
		return
	}
	k.savedAt = time.Now()
	f.saveDebts()
	isInOutage := !f.outage.began.IsZero()
	hasNewFamilies := e.tables.mayHaveChanged.Swap(false) && !maps.EqualFunc(k.families, e.carry.Known(), slices.Equal)
	if hasNewFamilies || e.isStoreDown() != k.savedInOutage ||
		isInOutage && time.Since(k.sightingsSaved) >= saveSightingsEvery {
		e.saveSeen()
	}
}

func (e *Engine) closeFallback() {
	f := e.fallback
	if f.kept.seen != nil {
		e.saveSeen()
		f.saveDebts()
		f.kept.report("what is owed to the store", f.owed.close())
	}
	f.kept.report("the emergency counters", f.local.Close())
}

func (e *Engine) saveSeen() {
	f := e.fallback
	k := &e.fallback.kept
	families := e.carry.Known()
	isDown := e.isStoreDown()
	err := k.seen.Save(func(bool) iter.Seq[journal.Frame] {
		return func(yield func(journal.Frame) bool) {
			if isDown && !yield(journal.Frame{Stamp: outageFrame}) {
				return
			}
			for name, text := range families {
				if !yield(journal.Frame{Stamp: familyFrame, Records: binenc.Text(binenc.Text(nil, name), text)}) {
					return
				}
			}
			for shard := range seenShards {
				if !yield(journal.Frame{Stamp: sightingsFrame, Records: f.seen.append(nil, shard)}) {
					return
				}
			}
		}
	})
	// Closing it makes the next save write the whole file too.
	err = errors.Join(err, k.seen.Close())
	if err == nil {
		k.sightingsSaved = time.Now()
		k.families = families
		k.savedInOutage = isDown
	}
	k.report("what the store last said", err)
}

func (s *lastSeen) append(b []byte, shard int) []byte {
	sh := &s.shards[shard]
	sh.Lock()
	defer sh.Unlock()
	b = binenc.Ints(b, int64(s.seed))
	for hash, seen := range sh.byHash {
		b = binenc.Ints(b, int64(hash), seen.left, seen.at, seen.until)
	}
	return b
}

func (s *lastSeen) read(r *binenc.Reader) {
	s.seed = uint64(r.Int())
	for r.More() {
		hash := uint64(r.Int())
		s.shards[hash%seenShards].put(hash, sighting{r.Int(), r.Int(), r.Int()})
	}
}

// saveDebts syncs the journal, to which each change has already been appended.
func (f *fallback) saveDebts() {
	ds := &f.owed
	if ds.file == nil {
		return
	}
	f.kept.saving.Lock()
	defer f.kept.saving.Unlock()
	f.kept.report("what is owed to the store", ds.file.SaveUnder(&ds.mu, func(all bool) iter.Seq[journal.Frame] {
		if !all {
			return slices.Values([]journal.Frame(nil))
		}
		var records []byte
		for _, d := range ds.byName {
			records = d.append(records)
		}
		return slices.Values([]journal.Frame{{Records: records}})
	}))
}

func (ds *debts) close() error {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	return ds.file.Close()
}

func (d *debt) append(b []byte) []byte {
	return binenc.Ints(d.charge.Pack(b), d.ends, d.open, d.unsure, d.sealed, d.round)
}

func (ds *debts) read(r *binenc.Reader, unpacker *store.Unpacker) bool {
	for r.More() {
		charge, ok := unpacker.Charge(r)
		saved := debt{charge: charge, ends: r.Int(), open: r.Int(), unsure: r.Int(), sealed: r.Int(), round: r.Int()}
		if !ok || r.Failed() {
			return false
		}
		d := ds.get(&charge, 0)
		*d = saved
		ds.forgetIfEmpty(d)
	}
	return true
}
