package robustness

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// recorder gathers a history from many goroutines.
type recorder struct {
	began time.Time

	mu       sync.Mutex
	recorded history.History
}

func newRecorder(setup history.Setup) *recorder {
	return &recorder{began: time.Now(), recorded: history.History{Setup: setup}}
}

func (r *recorder) now() time.Duration { return time.Since(r.began) }

// addCall records a call that has just ended, and gives it its ID and its end.
func (r *recorder) addCall(call *history.Call) {
	r.mu.Lock()
	defer r.mu.Unlock()
	call.End = r.now()
	call.ID = len(r.recorded.Calls) + 1
	r.recorded.Calls = append(r.recorded.Calls, *call)
}

func (r *recorder) addFault(fault history.Fault) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.recorded.Faults = append(r.recorded.Faults, fault)
}

func (r *recorder) addEvents(events []history.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.recorded.Events = append(r.recorded.Events, events...)
}

// history returns what has been recorded so far. Records are only ever appended.
func (r *recorder) history() *history.History {
	r.mu.Lock()
	defer r.mu.Unlock()
	return new(r.recorded)
}

const lossEvent = "store_lost_data"

// collectEvents records the losses that the nodes logged and audited. An entry takes a moment to reach
// the audit log, so it waits a while for the last that was logged.
func (f *fleet) collectEvents() {
	logged := f.loggedLosses()
	var audited []history.Event
	for deadline := time.Now().Add(30 * time.Second); time.Now().Before(deadline); time.Sleep(100 * time.Millisecond) {
		audited = f.auditedLosses()
		isMissing := func(line history.Event) bool {
			return !slices.ContainsFunc(audited, func(entry history.Event) bool { return entry.Time > line.Time-time.Second })
		}
		if !slices.ContainsFunc(logged, isMissing) {
			break
		}
	}
	f.recorder.addEvents(append(logged, audited...))
}

func (f *fleet) loggedLosses() []history.Event {
	var events []history.Event
	for _, n := range f.nodes {
		for text := range strings.Lines(n.output()) {
			var line struct {
				Time time.Time
				Msg  string
			}
			if json.Unmarshal([]byte(text), &line) == nil && line.Msg == lossEvent {
				events = append(events, history.Event{Name: lossEvent, Node: n.index, Time: line.Time.Sub(f.recorder.began)})
			}
		}
	}
	return events
}

func (f *fleet) auditedLosses() []history.Event {
	var events []history.Event
	for _, n := range f.nodes {
		if n.role == follower {
			continue
		}
		var page struct{ Entries []struct{ Time time.Time } }
		f.must(n.ask(http.MethodGet, "/v1/audit?limit=1000&action="+lossEvent, nil, &page))
		for _, entry := range page.Entries {
			events = append(events, history.Event{Name: lossEvent, Node: n.index, Time: entry.Time.Sub(f.recorder.began), Audited: true})
		}
	}
	return events
}
