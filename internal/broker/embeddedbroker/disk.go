package embeddedbroker

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/shirou/gopsutil/v4/disk"

	"github.com/weirhq/weir/internal/broker"
)

// reserve, or a tenth of a small disk, is left for the results that draining writes, and for the node's other files.
const reserve = 256 << 20

func checkRoom(dir string) error {
	usage, err := disk.Usage(dir)
	if err == nil && usage.Free < min(reserve, usage.Total/10) {
		return fmt.Errorf("%w: its disk has only %d KiB free", broker.ErrFull, usage.Free>>10)
	}
	return err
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
