package server

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/event"
	"github.com/weirhq/weir/internal/fleet"
	"github.com/weirhq/weir/internal/live"
	"github.com/weirhq/weir/internal/policy"
	"github.com/weirhq/weir/internal/sleep"
	"github.com/weirhq/weir/internal/watch"
	"github.com/weirhq/weir/internal/yamlfile"
)

// A file waits this long for its number, and is then enforced as version 0 until it has
// one. The short time is for what may well be slow: PostgreSQL, or many rows.
const (
	shortRecordTime = 3 * time.Second
	longRecordTime  = 30 * time.Second
	manyRowsSize    = 1 << 20
)

// policyFile keeps a node on its --policy file, and has each good load recorded.
type policyFile struct {
	*node
	mu      sync.Mutex
	version fleet.Version
	// rowsPath is empty unless the lookup has a file, whose last good content is rows.
	rowsPath string
	rows     []byte
	// loads counts changes to all that, and recorded is the last of them that the database has.
	loads, recorded int
	// cancel ends the recording of what a later load replaces.
	cancel context.CancelFunc
}

func (n *node) startFile(ctx context.Context) (tasks []func(context.Context), err error) {
	f := &policyFile{node: n, cancel: func() {}}
	content, err := yamlfile.ReadFile(n.PolicyFile)
	if err != nil {
		return nil, fmt.Errorf("read the policy: %w", err)
	}
	if err := f.load(ctx, content); errors.As(err, new(yamlfile.Problems)) {
		return nil, fmt.Errorf("%s is not a valid policy:\n%w", n.PolicyFile, err)
	} else if err != nil {
		return nil, err
	}
	return append(tasks, func(ctx context.Context) { f.follow(ctx, content) }, f.followRows, f.catchUp), nil
}

// read gives what the node can enforce, and the database can store.
func (f *policyFile) read(content []byte) (d policy.Document, rowsPath string, rows []byte, err error) {
	p, err := policy.ParseIn(filepath.Dir(f.PolicyFile), content)
	if err != nil {
		return d, "", nil, err
	}
	if d, err = policy.NewDocument(filepath.Dir(f.PolicyFile), content); err == nil {
		_, err = p.HideSecrets(d)
	}
	if rowsPath = p.Lookup.File(); err == nil && rowsPath != "" {
		rows, err = policy.ReadRows(rowsPath)
	}
	if err == nil {
		err = f.policy.Accepts(p)
	}
	return d, rowsPath, rows, err
}

func (f *policyFile) load(ctx context.Context, content []byte) error {
	document, rowsPath, rows, err := f.read(content)
	if err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.cancel()
	patience := longRecordTime
	if f.Control.isRemote() || len(rows) > manyRowsSize {
		patience = shortRecordTime
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	version := fleet.Version{Document: document}
	if version.Number, err = f.record(ctx, document, rows); err != nil {
		f.events.Warning(event.PolicyWarning)("the file is enforced as version 0 until it has been recorded: " + err.Error())
	}
	f.loads++
	if err := f.follower.Pin(version, rows); err != nil {
		return err
	}
	if f.version, f.rowsPath, f.rows = version, rowsPath, rows; version.Number != 0 {
		f.recorded = f.loads
	}
	return nil
}

func (f *policyFile) record(ctx context.Context, d policy.Document, rows []byte) (int64, error) {
	done, err := f.plane.RecordFile(ctx, d, rows)
	if err != nil {
		return 0, err
	}
	if done.RowsRefused != nil {
		f.events.Warning(event.PolicyWarning)("nodes that follow this one do not get the lookup's rows: " + done.RowsRefused.Error())
	}
	return done.Version, nil
}

// follow keeps the last good policy whenever the file is not one.
func (f *policyFile) follow(ctx context.Context, content []byte) {
	watch.One(f.PolicyFile, yamlfile.ReadFile).Follow(ctx, []watch.File{{Path: f.PolicyFile, Content: content}}, func(files []watch.File, err error) {
		if err == nil {
			err = f.load(ctx, files[0].Content)
		}
		if _, version := f.policy.Engine.Policy(); err != nil {
			f.events.Emit(slog.LevelError, event.PolicyRejected, slog.String("file", f.PolicyFile), slog.Int64("keeping_version", version), brief(err))
		}
	})
}

func (f *policyFile) followRows(ctx context.Context) {
	source := watch.Source{Read: policy.ReadRows, List: func() ([]string, error) {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.rowsPath == "" {
			return nil, nil
		}
		return []string{f.rowsPath}, nil
	}}
	source.Follow(ctx, nil, func(files []watch.File, err error) {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.rowsPath == "" || err == nil && (len(files) == 0 || files[0].Path != f.rowsPath) {
			return
		}
		if err == nil && !bytes.Equal(files[0].Content, f.rows) {
			if err = f.follower.PinRows(files[0].Content); err == nil {
				f.rows, f.loads = files[0].Content, f.loads+1
			}
		}
		live.AnnounceRows(f.events, f.rowsPath, f.policy.Engine.Plan().Enforced.Lookup.Len(), err)
	})
}

// catchUp records what the node runs and the database lacks.
func (f *policyFile) catchUp(ctx context.Context) {
	for sleep.For(ctx, 250*time.Millisecond) == nil {
		attempt, cancel := context.WithCancel(ctx)
		f.mu.Lock()
		version, rows, loads, behind := f.version, f.rows, f.loads, f.recorded != f.loads
		f.cancel = cancel
		if f.mu.Unlock(); behind {
			number, err := f.record(attempt, version.Document, rows)
			f.mu.Lock()
			if err == nil && f.loads == loads {
				if f.recorded, f.version.Number = loads, number; number != version.Number {
					_ = f.follower.Pin(f.version, rows) // only its number is new
				}
			}
			f.mu.Unlock()
		}
		cancel()
	}
}
