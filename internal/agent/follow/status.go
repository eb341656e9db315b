package follow

import (
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
)

// Status returns the versions that the node runs, and how up to date it is. It never blocks.
func (f *Follower) Status() fleet.Status {
	last := f.status.Load()
	s := last.Status
	age := time.Since(last.lastContact)
	s.Age = age.Milliseconds()
	s.Stale = age > f.StaleAfter
	s.Uptime = time.Since(f.createdAt).Milliseconds()
	s.Version = f.enforcedVersion()
	return s
}

// statusSnapshot is the part of the status that changes only under f.mu.
type statusSnapshot struct {
	fleet.Status
	lastContact time.Time
}

// unlock publishes the current status and releases f.mu. If the status has changed, it triggers a
// report.
func (f *Follower) unlock() {
	defer f.mu.Unlock()
	s := fleet.Status{
		Name:       f.Name,
		Region:     f.Region,
		Epoch:      f.cursor.Epoch,
		Revision:   f.cursor.Revision,
		Refusal:    f.refusal,
		StaleAfter: f.StaleAfter.Milliseconds(),
		HasFile:    f.HasFile,
		Gateway:    f.gateway,
	}
	if r := f.saved.Release.Rollout; r != nil && !f.HasFile {
		s.Candidate = r.Version
		s.Stage = r.Stage
		s.Percent = r.Percent
	}
	last := f.status.Swap(&statusSnapshot{s, f.lastContact})
	if last == nil || last.Status != s {
		wake(f.reportNow)
	}
}
