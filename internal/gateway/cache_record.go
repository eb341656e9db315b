package gateway

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"

	"github.com/weirhq/weir/internal/base/atomicfile"
)

// cacheRecordName is a file in the data dir, which is stored data: a JSON object with the paths of
// each route that has a cache, by the route's name.
const cacheRecordName = "cached-routes.json"

// RecordCaches notes in the data dir which routes have a cache, and must follow each Load. No
// write deletes from a cache while that is off or has other paths, so at a start it first clears
// those that the node's last run did not have as they are now.
func (g *Gateway) RecordCaches(isStart bool) error {
	if g.DataDir == "" || g.Redis.URL == "" {
		return nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	file := filepath.Join(g.DataDir, cacheRecordName)
	content, err := os.ReadFile(file)
	isFirstRun := errors.Is(err, fs.ErrNotExist)
	var before map[string]string
	_ = json.Unmarshal(content, &before) // a record that cannot be read vouches for no cache

	now := map[string]string{}
	for _, r := range g.table.Load().cached {
		now[r.Name] = r.Paths
		if isStart && !isFirstRun && before[r.Name] != r.Paths {
			g.noteJournal(r.cache.Clear(g.life))
		}
	}
	if before != nil && maps.Equal(before, now) {
		return nil
	}
	content, err = json.Marshal(now)
	if err == nil {
		err = atomicfile.Write(file, content)
	}
	if err != nil {
		return fmt.Errorf("record which routes have a cache: %w", err)
	}
	return nil
}
