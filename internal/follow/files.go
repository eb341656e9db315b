package follow

import (
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/weirhq/weir/internal/event"
	"github.com/weirhq/weir/internal/wholefile"
)

// readEach gives what a folder's files have, in the order of their names.
func readEach[T any](dir string, logger *slog.Logger, complaint string, pathOf func(T) string) (all []T) {
	entries, _ := os.ReadDir(dir) // there is none before the first file
	for _, entry := range entries {
		var value T
		path := filepath.Join(dir, entry.Name())
		if content, err := os.ReadFile(path); err == nil && json.Unmarshal(content, &value) == nil && pathOf(value) == path {
			all = append(all, value)
		} else if filepath.Ext(path) == ".json" {
			logger.Warn(complaint, "file", path)
		}
	}
	return all
}

func save(path string, value any, logger *slog.Logger) {
	content, _ := json.Marshal(value) // these types always encode
	if err := wholefile.Write(path, content); err != nil {
		logger.Error(string(event.SaveFailed), "error", err)
	}
}
