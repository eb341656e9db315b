package follow

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/weirhq/weir/internal/event"
	"github.com/weirhq/weir/internal/fleet"
	"github.com/weirhq/weir/internal/wholefile"
)

const (
	keptName   = "last-good-policy.json"
	keptFormat = 1
)

// kept is the copy on disk, and so stored data. The file's time is when the control plane was last heard.
type kept struct {
	Format   int           `json:"format"`
	Epoch    string        `json:"epoch"`
	Revision int64         `json:"revision"`
	Release  fleet.Release `json:"release"`
	// HasFile says that Tables lacks fleet.FileTable.
	HasFile bool `json:"has_file"`
	// Tables is by name, key and column.
	Tables map[string]map[string]map[string]string `json:"tables"`
}

// apply takes in a state's rows, and names the tables that they are in.
func (k *kept) apply(s fleet.State) (touched map[string]bool) {
	if touched = map[string]bool{}; s.Whole || k.Tables == nil {
		k.Tables = map[string]map[string]map[string]string{}
	}
	for _, row := range s.Rows {
		if touched[row.Table] = true; k.Tables[row.Table] == nil {
			k.Tables[row.Table] = map[string]map[string]string{}
		}
		if k.Tables[row.Table][row.Key] = row.Cells; row.Cells == nil {
			delete(k.Tables[row.Table], row.Key)
		}
	}
	k.Epoch, k.Revision = s.Epoch, s.Revision
	return touched
}

func (f *Follower) keptPath() string { return filepath.Join(f.DataDir, keptName) }

// load reports whether there is a copy that this node can use.
func (f *Follower) load() bool {
	if f.DataDir == "" {
		return false
	}
	var k kept
	info, err := os.Stat(f.keptPath())
	var content []byte
	if err == nil {
		content, err = os.ReadFile(f.keptPath())
	}
	if err == nil {
		err = json.Unmarshal(content, &k)
	}
	if err == nil && k.Format != keptFormat {
		err = fmt.Errorf("its format is %d, and this release reads %d", k.Format, keptFormat)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		f.Events.Emit(slog.LevelError, event.PolicyRejected, slog.String("file", f.keptPath()), slog.Any("error", err))
	}
	if err != nil || k.HasFile != f.HasFile {
		return false
	}
	f.kept, f.heard = k, info.ModTime()
	return true
}

func (f *Follower) save() {
	if f.DataDir == "" || !f.hasPlan {
		return
	}
	f.kept.Format, f.kept.HasFile = keptFormat, f.HasFile
	content, err := json.Marshal(f.kept)
	if err == nil {
		err = wholefile.Write(f.keptPath(), content)
	}
	if err == nil {
		err = os.Chtimes(f.keptPath(), time.Time{}, f.heard)
	}
	if f.unsaved = err != nil; f.unsaved {
		f.Events.Failure(event.SaveFailed)(err)
	}
}

// touch also makes up for a save that failed.
func (f *Follower) touch() {
	if f.DataDir != "" && (f.unsaved || os.Chtimes(f.keptPath(), time.Time{}, f.heard) != nil) {
		f.save()
	}
}
