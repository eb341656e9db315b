package embeddedbroker

import (
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/shirou/gopsutil/v4/disk"

	"github.com/weirhq/weir/internal/queue/broker"
)

// reservedSpace is the disk space that Append leaves free, for the results that are written as the
// queue drains and for the node's other files. On a small disk it leaves a tenth instead.
const reservedSpace = 256 << 20

// checkFreeSpace returns an error that wraps broker.ErrFull if the disk is nearly full. While there
// is ample space, it checks the disk only ten times a second.
func (b *Broker) checkFreeSpace() error {
	if last := b.lastAmpleSpace.Load(); last != nil && time.Since(*last) < 100*time.Millisecond {
		return nil
	}
	usage, err := disk.Usage(b.Dir)
	switch {
	case err != nil:
		return err
	case usage.Free < min(reservedSpace, usage.Total/10):
		return fmt.Errorf("%w: its disk has only %d KiB free", broker.ErrFull, usage.Free>>10)
	case usage.Free > 4*reservedSpace:
		b.lastAmpleSpace.Store(new(time.Now()))
	}
	return nil
}

// probeDisk writes and removes a file of 1 MiB in dir, and returns any error.
func probeDisk(dir string) error {
	path := filepath.Join(dir, "probe")
	if err := os.WriteFile(path, make([]byte, 1<<20), 0o600); err != nil {
		_ = os.Remove(path) // the file may never have been created
		return err
	}
	return os.Remove(path)
}
