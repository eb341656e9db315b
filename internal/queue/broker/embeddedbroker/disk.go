package embeddedbroker

import (
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/shirou/gopsutil/v4/disk"

	"github.com/weirhq/weir/internal/queue/broker"
)

// reserve, or a tenth of a small disk, is left for the results that draining writes, and for the node's other files.
const reserve = 256 << 20

// checkRoom asks only ten times a second while the disk is far from full.
func (b *Broker) checkRoom() error {
	if last := b.roomy.Load(); last != nil && time.Since(*last) < 100*time.Millisecond {
		return nil
	}
	usage, err := disk.Usage(b.Dir)
	switch {
	case err != nil:
		return err
	case usage.Free < min(reserve, usage.Total/10):
		return fmt.Errorf("%w: its disk has only %d KiB free", broker.ErrFull, usage.Free>>10)
	case usage.Free > 4*reserve:
		b.roomy.Store(new(time.Now()))
	}
	return nil
}

// probe reports why the folder cannot take another MiB.
func probe(dir string) error {
	path := filepath.Join(dir, "probe")
	if err := os.WriteFile(path, make([]byte, 1<<20), 0o600); err != nil {
		_ = os.Remove(path) // it may never have been made
		return err
	}
	return os.Remove(path)
}
