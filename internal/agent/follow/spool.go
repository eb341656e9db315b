package follow

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/event"
)

const (
	spoolName = "events"
	// maxSpooled is how many events may wait for delivery. Further events are dropped and counted.
	maxSpooled      = 10_000
	maxReportEvents = 200
)

// spool holds audit events until they are delivered, with a file for each. It is safe for
// concurrent use.
type spool struct {
	// dir is empty if events are kept only in memory.
	dir   string
	files *outbox

	mu      sync.Mutex
	waiting []fleet.Event
	dropped int64
}

// openSpool returns a spool that holds any events that earlier processes left undelivered in
// dataDir.
func openSpool(dataDir string, files *outbox, logger *slog.Logger) *spool {
	s := &spool{files: files}
	if dataDir == "" {
		return s
	}
	s.dir = filepath.Join(dataDir, spoolName)
	s.waiting = readJSONFiles(s.dir, logger, "event_unreadable", s.path)
	return s
}

func (s *spool) path(e fleet.Event) string { return filepath.Join(s.dir, e.ID+".json") }

// add converts e to an entry for the audit log, and queues it.
func (s *spool) add(node string, e event.Event) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.waiting) >= maxSpooled {
		s.dropped++
		return
	}
	// The ID starts with the time, so that listing the folder gives the events in order.
	kept := fleet.Event{
		ID:   fmt.Sprintf("%020d-%s", e.Time.UnixNano(), rand.Text()),
		Time: e.Time.UTC(),
		Node: node,
		Kind: string(e.Kind),
	}
	details := map[string]any{}
	for _, attr := range e.Details {
		value := attr.Value
		switch {
		case attr.Key == exemptionKey || attr.Key == event.RouteKey || attr.Key == event.UpstreamKey:
			kept.Subject = attr.Key + " " + value.String()
		case value.Kind() == slog.KindInt64 || value.Kind() == slog.KindBool:
			details[attr.Key] = value.Any()
		default:
			details[attr.Key] = fmt.Sprintf("%.2000s", value)
		}
	}
	kept.Details, _ = json.Marshal(details) // Integers, booleans and strings always encode.
	s.waiting = append(s.waiting, kept)
	if s.dir != "" {
		s.files.save(s.path(kept), kept)
	}
}

// next returns the oldest undelivered events, as many as fit in one report.
func (s *spool) next() []fleet.Event {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.waiting[:min(len(s.waiting), maxReportEvents)])
}

// delivered removes the events that next returned, and reports whether more are waiting. If any
// events were dropped, it queues an event with their count.
func (s *spool) delivered(node string, events []fleet.Event) (more bool) {
	if s.dir != "" {
		for _, e := range events {
			s.files.remove(s.path(e))
		}
	}
	s.mu.Lock()
	dropped := s.dropped
	s.waiting = s.waiting[len(events):]
	s.dropped = 0
	more = len(s.waiting) > 0 || dropped > 0
	s.mu.Unlock()
	if dropped > 0 {
		details := []slog.Attr{slog.Int64("count", dropped)}
		s.add(node, event.Event{Time: time.Now(), Kind: event.Dropped, Details: details})
	}
	return more
}
