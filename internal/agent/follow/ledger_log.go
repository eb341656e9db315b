package follow

import (
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/journal"
)

// A call log has a frame for each call that is not yet in a batch, so that killing the node loses
// none. Its first frame names the first batch that it will become, and each holds JSON.
const (
	callLogHeader = "weir usage 1\n"
	callLogSuffix = ".journal"
	// maxCallLog is only reached while no batch can be made, after a very long time with no control plane.
	maxCallLog = 256 << 20
)

// callLog appends to one such file. The zero value has yet to make it.
type callLog struct {
	file *os.File
	size int
	// hasFailed says that the file may end in part of a frame, and so takes no more.
	hasFailed bool
}

func callLogPath(batchPath string) string {
	return strings.TrimSuffix(batchPath, filepath.Ext(batchPath)) + callLogSuffix
}

func jsonFrame(value any) []byte {
	content, _ := json.Marshal(value) // these types always encode
	return journal.Frame{Records: content}.Encode()
}

// append makes the file if need be. It does not sync, so the call outlives the process but not the machine.
func (c *callLog) append(path string, first fleet.UsageBatch, call fleet.Usage) (err error) {
	if c.hasFailed || c.size > maxCallLog {
		return nil
	}
	defer func() { c.hasFailed = err != nil }()
	var content []byte
	if c.file == nil {
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			return err
		}
		c.file, err = os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
		if err != nil {
			return err
		}
		content = append([]byte(callLogHeader), jsonFrame(first)...)
	}
	n, err := c.file.Write(append(content, jsonFrame(call)...))
	c.size += n
	return err
}

func (c *callLog) close() {
	if c.file != nil {
		_ = c.file.Close() // its calls are in memory too
	}
	*c = callLog{}
}

// readCallLogs gives the batches that the logs in a folder were to become. A log gives the same
// batches however often it is read, so the control plane takes them once.
func readCallLogs(dir string, logger *slog.Logger) (batches []fleet.UsageBatch) {
	entries, _ := os.ReadDir(dir) // there is none before the first file
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) != callLogSuffix {
			continue
		}
		path := filepath.Join(dir, entry.Name())
		var first fleet.UsageBatch
		sums := map[fleet.UsageKey]fleet.UsageCounts{}
		_, err := journal.Open(path, callLogHeader, func(frame journal.Frame) bool {
			if first.Source == "" {
				return json.Unmarshal(frame.Records, &first) == nil
			}
			var call fleet.Usage
			if json.Unmarshal(frame.Records, &call) != nil {
				return false
			}
			sums[call.UsageKey] = sums[call.UsageKey].Plus(call.UsageCounts)
			return true
		})
		if err != nil {
			logger.Warn("usage_unreadable", "file", path, "error", err)
		}
		batches = append(batches, inBatches(first, sums)...)
	}
	return batches
}
