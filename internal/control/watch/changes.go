package watch

import (
	"sync"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/exemptions"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/tables"
)

// changesSince returns the changes that a node lacks, given the cursor c, which identifies the
// state that the node has.
func changesSince(tx *state.Tx, c fleet.Cursor, releases *releaseCache) fleet.State {
	// A node that is ahead has seen changes which the database has since lost, so it starts over
	// too.
	s := fleet.State{Epoch: tx.Epoch, Revision: tx.Revision, Whole: c.Epoch != tx.Epoch || c.Revision > tx.Revision}
	if s.Whole {
		c.Revision = 0
	}
	if tx.Enforced != 0 && (c.NeedsRelease || c.Revision < tx.Released) {
		s.Release = releases.current(tx)
	}
	if c.Revision < tx.Revision {
		var skipped string
		if c.HasFile {
			skipped = fleet.FileTable // The node reads those rows from its own file.
		}
		s.Rows = tables.ChangesSince(tx, c.Revision, skipped)
	}
	return s
}

// releaseCache keeps the last fleet.Release (all that nodes need, but for lookup rows) that was
// read, since every node asks for the same one. It is safe for concurrent use.
type releaseCache struct {
	mu       sync.Mutex
	release  *fleet.Release
	epoch    string
	released int64
}

// current returns the fleet.Release as of tx, and reads it from the database unless it is cached.
// The result is shared, and must not be changed.
func (c *releaseCache) current(tx *state.Tx) *fleet.Release {
	c.mu.Lock()
	release := c.release
	isCurrent := c.epoch == tx.Epoch && c.released == tx.Released
	c.mu.Unlock()
	if isCurrent {
		return release
	}
	release = readRelease(tx)
	if tx.Err() == nil {
		c.mu.Lock()
		c.release = release
		c.epoch = tx.Epoch
		c.released = tx.Released
		c.mu.Unlock()
	}
	return release
}

func readRelease(tx *state.Tx) *fleet.Release {
	r := &fleet.Release{
		Enforced: readVersion(tx, tx.Enforced),
		Rollout:  tx.Rollout,
		Grants:   exemptions.Grants(tx),
		Forces:   tx.Forces,
		Resets:   tx.Resets,
	}
	if tx.Rollout != nil {
		r.Candidate = new(readVersion(tx, tx.Rollout.Version))
	}
	return r
}

func readVersion(tx *state.Tx, number int64) (v fleet.Version) {
	const query = `SELECT number, author, document FROM versions WHERE number = $1`
	var author string
	tx.Get(query, []any{number}, &v.Number, &author, db.JSON(&v.Document))
	v.Starter = author == access.System.Name
	v.LacksRows = number == tx.LacksRows
	return v
}
