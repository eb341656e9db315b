package follow

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/atomicfile"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	savedName   = "last-good-policy.json"
	savedFormat = 1
	// smallFileSize is the size up to which rewriting the file is as fast as appending to it.
	smallFileSize = 64 << 10
	// saveRetryDelay is the pause before a failed save is retried. It keeps a node with large
	// tables from encoding them constantly while its disk is full.
	saveRetryDelay = 3 * time.Second
)

// savedState is the last good policy and its tables. Its JSON is a stored format: the first line of
// the file savedName, where each further line is a savedChange. The file's modification time
// records the last contact with the control plane.
type savedState struct {
	Format   int           `json:"format"`
	Epoch    string        `json:"epoch"`
	Revision int64         `json:"revision"`
	Release  fleet.Release `json:"release"`
	// HasFile is true if the node ran its own policy file, so Tables lacks fleet.FileTable.
	HasFile bool                    `json:"has_file"`
	Tables  map[string]policy.Table `json:"tables"`
}

// savedChange is an update that was appended to the saved file. It applies only on top of the
// revision From.
type savedChange struct {
	From int64 `json:"from"`
	fleet.State
}

// apply updates the tables, the epoch and the revision from s. It returns the keys of the changed
// rows, by table.
func (k *savedState) apply(s fleet.State) (keys map[string][]string) {
	keys = map[string][]string{}
	if s.Whole || k.Tables == nil {
		k.Tables = map[string]policy.Table{}
	}
	for _, row := range s.Rows {
		keys[row.Table] = append(keys[row.Table], row.Key)
		if k.Tables[row.Table] == nil {
			k.Tables[row.Table] = policy.Table{}
		}
		k.Tables[row.Table][row.Key] = row.Cells
		if row.Cells == nil {
			delete(k.Tables[row.Table], row.Key)
		}
	}
	k.Epoch = s.Epoch
	k.Revision = s.Revision
	return keys
}

func (f *Follower) savedPath() string { return filepath.Join(f.DataDir, savedName) }

// load reads the saved file into f.saved, and reports whether this node can use it.
func (f *Follower) load() bool {
	if f.DataDir == "" {
		return false
	}
	var k savedState
	info, err := os.Stat(f.savedPath())
	var content []byte
	if err == nil {
		content, err = os.ReadFile(f.savedPath())
	}
	first, changes, _ := bytes.Cut(content, []byte("\n"))
	if err == nil {
		err = json.Unmarshal(first, &k)
	}
	if err == nil && k.Format != savedFormat {
		err = fmt.Errorf("its format is %d, and this release reads %d", k.Format, savedFormat)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		f.Events.Emit(slog.LevelError, event.PolicyRejected, slog.String("file", f.savedPath()), slog.Any("error", err))
	}
	if err != nil || k.HasFile != f.HasFile {
		return false
	}
	for line := range bytes.Lines(changes) {
		var c savedChange
		if json.Unmarshal(line, &c) != nil || c.Epoch != k.Epoch || c.From != k.Revision {
			continue // The next watch fetches any change that a crash cut short.
		}
		k.apply(c.State)
		if c.Release != nil {
			k.Release = *c.Release
		}
	}
	f.saved = k
	f.lastContact = info.ModTime()
	return true
}

// saveChange saves the change s, which follows the revision from. It appends to a large file until
// that has about doubled in size, and otherwise rewrites the file.
func (f *Follower) saveChange(from int64, s fleet.State) {
	s.Release = &f.saved.Release
	if f.appendRoom > 0 && !s.Whole && f.saveError == nil {
		line, err := json.Marshal(savedChange{from, s})
		f.appendRoom -= len(line)
		if err == nil && f.appendRoom > 0 && appendLine(f.savedPath(), line) == nil {
			return
		}
	}
	f.save()
}

// appendLine appends line to the file and syncs it. It writes the newline first, in case a crash
// cut the previous line short.
func appendLine(path string, line []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	_, err = file.Write(append([]byte("\n"), line...))
	return errors.Join(err, file.Sync(), file.Close())
}

// save rewrites the saved file. It records a failure for retrySave.
func (f *Follower) save() {
	if f.DataDir == "" || !f.hasPlan {
		return
	}
	f.saved.Format = savedFormat
	f.saved.HasFile = f.HasFile
	content, err := json.Marshal(f.saved)
	if err == nil {
		err = atomicfile.Write(f.savedPath(), content)
	}
	if err == nil {
		err = os.Chtimes(f.savedPath(), time.Time{}, f.lastContact)
	}
	f.appendRoom = len(content) - smallFileSize
	f.saveError = err
	f.lastSaveAttempt = time.Now()
	f.Saves.Failure(event.SaveFailed)(err)
}

// retrySave retries a failed save after saveRetryDelay. Until a save succeeds, it repeats the
// failure to f.Saves.
func (f *Follower) retrySave() {
	f.Saves.Failure(event.SaveFailed)(f.saveError)
	if f.saveError != nil && time.Since(f.lastSaveAttempt) >= saveRetryDelay {
		f.save()
	}
}

// touch sets the saved file's modification time to the last contact with the control plane. It
// rewrites the file if that fails, as when the file was deleted.
func (f *Follower) touch() {
	if f.DataDir == "" || f.saveError != nil {
		return
	}
	if err := os.Chtimes(f.savedPath(), time.Time{}, f.lastContact); err != nil {
		f.save()
	}
}
