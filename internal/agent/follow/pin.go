package follow

import (
	"errors"

	"github.com/weirhq/weir/internal/api/fleet"
)

// pinnedFile is the node's own policy file, with the last valid content of its lookup's file.
type pinnedFile struct {
	fleet.Version
	rows []byte
}

// Pin enforces the node's own policy file, with rows as the content of its lookup's file. After an
// error the previous policy stays in force.
func (f *Follower) Pin(v fleet.Version, rows []byte) error {
	f.mu.Lock()
	defer f.unlock()
	old := f.pinned
	f.pinned = &pinnedFile{v, rows}
	err := f.runRelease(f.wanted)
	if err != nil {
		f.pinned = old
		return errors.Unwrap(err)
	}
	f.refusal = ""
	wake(f.reportNow)
	return nil
}

// PinRows replaces the lookup's rows in the policy that was given to Pin. That lookup must have a
// file. PinRows returns an error if content is invalid.
func (f *Follower) PinRows(content []byte) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	err := f.policy.Engine.Plan().Enforced.Lookup.SetRows(content)
	if err == nil {
		f.pinned.rows = content
	}
	return err
}
