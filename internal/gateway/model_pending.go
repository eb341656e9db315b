package gateway

import (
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

// The journal of pending calls is stored data. Each frame is stamped in Unix milliseconds, and is a
// JSON object of calls by their tickets, in which null removes one.
const (
	pendingName, pendingHeader = "model-calls", "weir model calls 1\n"
	// pendingTick is how often it is synced, and notes that the node is still running.
	pendingTick = time.Second
	// A finished call stays for retiredTicks, since counters in memory reach the disk a little later.
	retiredTicks = 4
)

// pendingCall is a call to a model whose ticket has yet to be finished. It has no prompt and no key.
type pendingCall struct {
	Account     fleet.UsageKey `json:"account"`
	API         llm.API        `json:"api,omitzero"`
	Began       time.Time      `json:"began,omitzero"`
	Estimate    llm.Bill       `json:"estimate"`
	UsualOutput int64          `json:"usual_output,omitzero"`
	// OpenAnswers is the number of answers that a call with no cap asks for, and 0 for any other call.
	OpenAnswers int64 `json:"open_answers,omitzero"`
	IsClaimed   bool  `json:"claimed,omitzero"`

	// Used is nil until the call has ended.
	Used           []amount.Cost `json:"used,omitzero"`
	Status         int           `json:"status,omitzero"`
	MayHaveCounted bool          `json:"may_have_counted,omitzero"`
}

// pendingCalls keeps them in the data dir, so that a node which is killed can settle them when it is
// back. It is safe for concurrent use, and does nothing until it is opened.
type pendingCalls struct {
	mu    sync.Mutex
	file  *journal.File
	calls map[string]pendingCall
	// retired has the tickets that were finished in each of the last ticks, newest first.
	retired [retiredTicks][]string
	// stopped is a time by which the last run had stopped.
	stopped time.Time
}

// open reads the calls that the last run left, and writes nothing.
func (p *pendingCalls) open(dataDir string) (err error) {
	p.calls = map[string]pendingCall{}
	p.file, err = journal.Open(filepath.Join(dataDir, pendingName), pendingHeader, func(frame journal.Frame) bool {
		var changes map[string]*pendingCall
		if json.Unmarshal(frame.Records, &changes) != nil {
			return false
		}
		for ticket, call := range changes {
			delete(p.calls, ticket)
			if call != nil {
				p.calls[ticket] = *call
			}
		}
		p.stopped = time.UnixMilli(frame.Stamp).Add(pendingTick)
		return true
	})
	if err != nil {
		return fmt.Errorf("%w; move the file away to leave its calls charged as they were reserved", err)
	}
	return nil
}

// put returns once the call would outlive the process.
func (p *pendingCalls) put(ticket string, call pendingCall) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.file != nil && !reflect.DeepEqual(p.calls[ticket], call) {
		p.calls[ticket] = call
		_ = p.file.Append(frameOf(map[string]pendingCall{ticket: call})) // the next save writes all, or reports why not
	}
}

// retire removes a call a few seconds from now. Until then a restart finishes it again, which is harmless.
func (p *pendingCalls) retire(ticket string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.file != nil {
		p.retired[0] = append(p.retired[0], ticket)
	}
}

// removeRetired ends a tick, and returns the change to store. The lock must be held.
func (p *pendingCalls) removeRetired() map[string]any {
	removed := map[string]any{}
	for _, ticket := range p.retired[retiredTicks-1] {
		delete(p.calls, ticket)
		removed[ticket] = nil
	}
	copy(p.retired[1:], p.retired[:])
	p.retired[0] = nil
	return removed
}

func frameOf(changes any) journal.Frame {
	records, _ := json.Marshal(changes) // these types always encode
	return journal.Frame{Stamp: time.Now().UnixMilli(), Records: records}
}

// save syncs the file, and must not run twice at once.
func (p *pendingCalls) save() error {
	p.mu.Lock()
	removed := p.removeRetired()
	p.mu.Unlock()
	err := p.file.SaveUnder(&p.mu, func(all bool) iter.Seq[journal.Frame] {
		return func(yield func(journal.Frame) bool) {
			if all {
				yield(frameOf(p.calls))
			} else if len(p.calls)+len(removed) > 0 {
				yield(frameOf(removed))
			}
		}
	})
	if err != nil {
		return fmt.Errorf("save the calls to models that are in progress: %w", err)
	}
	return nil
}

func (p *pendingCalls) close() {
	if p.file != nil {
		_ = p.file.Close() // the system writes out the rest
	}
}
