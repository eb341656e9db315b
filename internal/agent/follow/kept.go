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
	keptName   = "last-good-policy.json"
	keptFormat = 1
	// smallCopy bytes are written anew as quickly as they are added to.
	smallCopy = 64 << 10
	// resavePause keeps a node with large tables from encoding them all the time while its disk is full.
	resavePause = 3 * time.Second
)

// kept is the copy on disk, and so stored data. In a large file, lines of change follow
// it. The file's time is when the control plane was last heard.
type kept struct {
	Format   int           `json:"format"`
	Epoch    string        `json:"epoch"`
	Revision int64         `json:"revision"`
	Release  fleet.Release `json:"release"`
	// HasFile says that Tables lacks fleet.FileTable.
	HasFile bool                    `json:"has_file"`
	Tables  map[string]policy.Table `json:"tables"`
}

// change holds only after the revision that it starts from.
type change struct {
	From int64 `json:"from"`
	fleet.State
}

// apply takes in a state's rows, and lists their keys by table.
func (k *kept) apply(s fleet.State) (keys map[string][]string) {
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
	first, changes, _ := bytes.Cut(content, []byte("\n"))
	if err == nil {
		err = json.Unmarshal(first, &k)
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
	for line := range bytes.Lines(changes) {
		// One that a crash cut short is fetched again.
		if c := new(change); json.Unmarshal(line, c) == nil && c.Epoch == k.Epoch && c.From == k.Revision {
			k.apply(c.State)
			if c.Release != nil {
				k.Release = *c.Release
			}
		}
	}
	f.kept, f.heard = k, info.ModTime()
	return true
}

// saveChange appends to a large copy, until that has doubled.
func (f *Follower) saveChange(from int64, s fleet.State) {
	s.Release = &f.kept.Release
	if f.room > 0 && !s.Whole && f.saveError == nil {
		line, err := json.Marshal(change{from, s})
		f.room -= len(line)
		if err == nil && f.room > 0 && appendLine(f.keptPath(), line) == nil {
			return
		}
	}
	f.save()
}

// appendLine starts with the line end, in case the one before was cut short.
func appendLine(path string, line []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	_, err = file.Write(append([]byte("\n"), line...))
	return errors.Join(err, file.Sync(), file.Close())
}

func (f *Follower) save() {
	if f.DataDir == "" || !f.hasPlan {
		return
	}
	f.kept.Format = keptFormat
	f.kept.HasFile = f.HasFile
	content, err := json.Marshal(f.kept)
	if err == nil {
		err = atomicfile.Write(f.keptPath(), content)
	}
	if err == nil {
		err = os.Chtimes(f.keptPath(), time.Time{}, f.heard)
	}
	f.room = len(content) - smallCopy
	f.saveError = err
	f.triedAt = time.Now()
	f.Saves.Failure(event.SaveFailed)(err)
}

// retrySave makes up for a save that failed, and until then goes on reporting the failure.
func (f *Follower) retrySave() {
	f.Saves.Failure(event.SaveFailed)(f.saveError)
	if f.saveError != nil && time.Since(f.triedAt) >= resavePause {
		f.save()
	}
}

// touch notes on the copy that the control plane was heard, and writes it anew if it has gone.
func (f *Follower) touch() {
	if f.DataDir != "" && f.saveError == nil && os.Chtimes(f.keptPath(), time.Time{}, f.heard) != nil {
		f.save()
	}
}
