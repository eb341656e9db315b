package llmproxy

import (
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"path/filepath"
	"reflect"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/journal"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/llm"
)

// The journal of pending calls is a stored file in the data dir. Each frame has a timestamp in Unix
// milliseconds, and a JSON object that maps tickets to pendingCalls, in which null removes a call.
const (
	journalName   = "model-calls"
	journalHeader = "weir model calls 1\n"
	// journalTick is how often the journal drops finished calls, and notes that the node is still
	// running.
	journalTick = time.Second
	// A finished call stays in the journal for retiredTicks ticks, since counters in memory reach
	// the disk a little later.
	retiredTicks = 4
)

// pendingCall is the stored form of a call whose ticket has yet to be finished. It has no prompt
// and no API key.
type pendingCall struct {
	Account     fleet.UsageKey `json:"account"`
	API         llm.API        `json:"api,omitzero"`
	Began       time.Time      `json:"began,omitzero"`
	Charged     time.Time      `json:"charged,omitzero"`
	Estimate    llm.Bill       `json:"estimate"`
	UsualOutput int64          `json:"usual_output,omitzero"`
	// OpenAnswers is the number of answers that an uncapped call asks for, and 0 for any other
	// call.
	OpenAnswers int64 `json:"open_answers,omitzero"`
	IsClaimed   bool  `json:"claimed,omitzero"`

	// Used holds the call's final costs. It is nil until the call has ended.
	Used           []amount.Cost `json:"used,omitzero"`
	Status         int           `json:"status,omitzero"`
	MayHaveCounted bool          `json:"may_have_counted,omitzero"`
}

// callJournal keeps the pending calls in the data dir, so that a node which is killed can settle
// them when it is back. It is safe for concurrent use, and does nothing until it is opened.
type callJournal struct {
	mu    sync.Mutex
	file  *journal.File
	calls map[string]pendingCall
	// retired lists the tickets that were finished in each of the last few journalTick periods,
	// newest first.
	retired [retiredTicks][]string
	// stopped is the latest time at which the node's previous run can have stopped.
	stopped time.Time
	// appended holds a signal while a call has been stored for which no sync has begun.
	appended chan struct{}
}

// open reads the calls that the last run left, and writes nothing.
func (j *callJournal) open(dataDir string) (err error) {
	j.calls = map[string]pendingCall{}
	j.appended = make(chan struct{}, 1)
	j.file, err = journal.Open(filepath.Join(dataDir, journalName), journalHeader, func(frame journal.Frame) bool {
		var changes map[string]*pendingCall
		if json.Unmarshal(frame.Records, &changes) != nil {
			return false
		}
		for ticket, call := range changes {
			delete(j.calls, ticket)
			if call != nil {
				j.calls[ticket] = *call
			}
		}
		j.stopped = time.UnixMilli(frame.Stamp).Add(journalTick)
		return true
	})
	if err != nil {
		return fmt.Errorf("%w; move the file away to leave its calls charged as they were reserved", err)
	}
	return nil
}

// isOpen reports whether calls are kept through a restart.
func (j *callJournal) isOpen() bool { return j.file != nil }

// put stores a call under its ticket. When it returns, the call would survive a kill of the
// process. It survives a power cut once keepSaved has synced it.
func (j *callJournal) put(ticket string, call pendingCall) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.file != nil && !reflect.DeepEqual(j.calls[ticket], call) {
		j.calls[ticket] = call
		// After an error, the next save writes all calls, or reports why it cannot.
		_ = j.file.Append(frameOf(map[string]pendingCall{ticket: call}))
		select {
		case j.appended <- struct{}{}:
		default:
		}
	}
}

// retire removes a call a few seconds from now. Until then a restart finishes the call again, which
// is harmless.
func (j *callJournal) retire(ticket string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.file != nil {
		j.retired[0] = append(j.retired[0], ticket)
	}
}

// endTick removes the calls that finished retiredTicks periods ago, and returns the removals to
// write to the journal.
func (j *callJournal) endTick() map[string]any {
	j.mu.Lock()
	defer j.mu.Unlock()
	removed := map[string]any{}
	for _, ticket := range j.retired[retiredTicks-1] {
		delete(j.calls, ticket)
		removed[ticket] = nil
	}
	copy(j.retired[1:], j.retired[:])
	j.retired[0] = nil
	return removed
}

func frameOf(changes any) journal.Frame {
	records, _ := json.Marshal(changes) // These types always encode.
	return journal.Frame{Stamp: time.Now().UnixMilli(), Records: records}
}

// keepSaved calls save at each tick, and as soon as a call has been stored, until ctx ends.
func (j *callJournal) keepSaved(ctx context.Context, save func(isTick bool) error) {
	ticks := time.NewTicker(journalTick)
	defer ticks.Stop()
	appended := j.appended
	for {
		isTick := false
		select {
		case <-ctx.Done():
			return
		case <-ticks.C:
			isTick = true
		case <-appended:
		}
		appended = j.appended
		if save(isTick) != nil {
			appended = nil // The next save rewrites the whole file, so it waits for a tick.
		}
	}
}

// save syncs the file. At a tick, it first removes the calls that finished a few seconds ago. Calls
// to it must not overlap.
func (j *callJournal) save(isTick bool) error {
	var removed map[string]any
	if isTick {
		removed = j.endTick()
	}
	err := j.file.SaveUnder(&j.mu, func(all bool) iter.Seq[journal.Frame] {
		return func(yield func(journal.Frame) bool) {
			if all {
				yield(frameOf(j.calls))
			} else if isTick && len(j.calls)+len(removed) > 0 {
				yield(frameOf(removed))
			}
		}
	})
	if err != nil {
		return fmt.Errorf("save the calls to models that are in progress: %w", err)
	}
	return nil
}

func (j *callJournal) close() {
	if j.file != nil {
		_ = j.file.Close() // The operating system writes out the rest.
	}
}
