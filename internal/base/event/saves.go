package event

import (
	"log/slog"
	"slices"
	"sync"
	"time"
)

// savesQuietFor is how long no save must fail before saving counts as working. It is several
// times the pause between retries, so that a slow disk does not make the state flap.
const savesQuietFor = 5 * time.Second

// Saves tracks whether a node can write to its data dir. Each writer reports every failure, and
// repeats the report about once a second until its save succeeds. So a few seconds without a report
// mean that everything is saved. Saves is safe for concurrent use.
type Saves struct {
	// Events gets the first failure of each kind, and SaveRecovered once the failures have ended.
	Events *Sink

	mu          sync.Mutex
	cause       error
	lastFailure time.Time
	logged      []Kind
	quiet       *time.Timer
}

// Failure returns the function through which a writer reports failures of the given kind. The
// function ignores a nil error.
func (s *Saves) Failure(kind Kind) func(error) {
	return func(err error) {
		if err != nil {
			s.fail(kind, err)
		}
	}
}

// Problem returns the text of the latest failure, or "" while saving works.
func (s *Saves) Problem() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.cause == nil {
		return ""
	}
	return s.cause.Error()
}

func (s *Saves) fail(kind Kind, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cause = err
	s.lastFailure = time.Now()
	if !slices.Contains(s.logged, kind) {
		s.logged = append(s.logged, kind)
		s.Events.Failure(kind)(err)
	}
	if s.quiet == nil {
		s.quiet = time.AfterFunc(savesQuietFor, s.endIfQuiet)
	}
}

// endIfQuiet emits SaveRecovered if no save has failed for savesQuietFor. Otherwise it resets the
// timer to check again.
func (s *Saves) endIfQuiet() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if left := savesQuietFor - time.Since(s.lastFailure); left > 0 {
		s.quiet.Reset(left)
		return
	}
	s.cause = nil
	s.logged = nil
	s.quiet = nil
	s.Events.Emit(slog.LevelInfo, SaveRecovered)
}
