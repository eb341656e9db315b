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
	// maxSpooled events wait. Further ones are only counted.
	maxSpooled     = 10_000
	eventsInReport = 200
)

// spool has a file for each event that is not yet delivered.
type spool struct {
	// dir is empty to keep them only in memory.
	dir   string
	files *outbox

	mu      sync.Mutex
	waiting []fleet.Event
	dropped int64
}

func openSpool(dataDir string, files *outbox, logger *slog.Logger) *spool {
	s := &spool{files: files}
	if dataDir == "" {
		return s
	}
	s.dir = filepath.Join(dataDir, spoolName)
	s.waiting = readEach(s.dir, logger, "event_unreadable", s.path)
	return s
}

func (s *spool) path(e fleet.Event) string { return filepath.Join(s.dir, e.ID+".json") }

func (s *spool) add(node string, e event.Event) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.waiting) >= maxSpooled {
		s.dropped++
		return
	}
	// IDs sort by time, as a folder's names do.
	kept := fleet.Event{
		ID:   fmt.Sprintf("%020d-%s", e.Time.UnixNano(), rand.Text()),
		Time: e.Time.UTC(),
		Node: node,
		Kind: string(e.Kind),
	}
	details := map[string]any{}
	for _, attr := range e.Details {
		switch value := attr.Value; {
		case attr.Key == exemptionKey || attr.Key == event.RouteKey || attr.Key == event.UpstreamKey:
			kept.Subject = attr.Key + " " + value.String()
		case value.Kind() == slog.KindInt64 || value.Kind() == slog.KindBool:
			details[attr.Key] = value.Any()
		default:
			details[attr.Key] = fmt.Sprintf("%.2000s", value)
		}
	}
	kept.Details, _ = json.Marshal(details) // these types always encode
	s.waiting = append(s.waiting, kept)
	if s.dir != "" {
		s.files.save(s.path(kept), kept)
	}
}

func (s *spool) next() []fleet.Event {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.waiting[:min(len(s.waiting), eventsInReport)])
}

// delivered takes what next gave, and reports whether more wait.
func (s *spool) delivered(node string, events []fleet.Event) (more bool) {
	for i := 0; i < len(events) && s.dir != ""; i++ {
		s.files.remove(s.path(events[i]))
	}
	s.mu.Lock()
	dropped := s.dropped
	s.waiting = s.waiting[len(events):]
	s.dropped = 0
	more = len(s.waiting) > 0 || dropped > 0
	s.mu.Unlock()
	if dropped > 0 {
		s.add(
			node,
			event.Event{Time: time.Now(), Kind: event.Dropped, Details: []slog.Attr{slog.Int64("count", dropped)}},
		)
	}
	return more
}
