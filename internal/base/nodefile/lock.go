package nodefile

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"

	"github.com/weirhq/weir/internal/base/atomicfile"
)

// lockName is the file that is locked instead of the folder where folders cannot be locked, as on
// Windows and NFS.
const lockName = "lock"

// Lock makes the caller the data dir's only owner, and creates the folder if it is missing. Call
// it before anything there is read or written. It does not wait: it fails if the folder has an
// owner, in this process or another. The lock ends with unlock, or with the process.
//
// The lock is on the folder itself, so it can be taken on a full or read-only disk. An empty Dir
// is no folder, and needs no lock.
func (d Dir) Lock() (unlock func() error, err error) {
	if d == "" {
		return func() error { return nil }, nil
	}
	if err := atomicfile.MakeFolder(string(d)); err != nil {
		return nil, fmt.Errorf("use the data dir: %w", err)
	}
	lock := flock.New(string(d), flock.SetFlag(os.O_RDONLY))
	locked, err := lock.TryLock()
	if err != nil {
		lock = flock.New(filepath.Join(string(d), lockName), flock.SetFlag(os.O_CREATE|os.O_RDWR))
		locked, err = lock.TryLock()
	}
	if err != nil {
		return nil, fmt.Errorf("lock the data dir: %w", err)
	}
	if !locked {
		return nil, fmt.Errorf("another process is using %s; give each node its own data dir", d)
	}
	return lock.Unlock, nil
}
