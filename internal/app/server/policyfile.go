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

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/filewatch"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/reload"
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
	// keyPath is empty unless the policy names a file of JWT keys.
	keyPath string
	// loads counts changes to all that, and recorded is the last of them that the database has taken or refused.
	loads, recorded int
	// cancel ends the recording of what a later load replaces.
	cancel context.CancelFunc
}

// parsedPolicy is a policy file's content, as the node enforces it and as the database stores it.
type parsedPolicy struct {
	*policy.Policy
	content  []byte
	document policy.Document
	// rows is the content of the lookup's file, if it has one.
	rows []byte
	// keys is that of its key file, likewise.
	keys []byte
}

func parsePolicy(path string, content []byte) (_ *parsedPolicy, err error) {
	p := &parsedPolicy{content: content}
	p.Policy, err = policy.ParseIn(filepath.Dir(path), content)
	if err != nil {
		return nil, err
	}
	// Reading these first means that no later change to them can be missed.
	if p.KeyFile() != "" {
		p.keys, err = yamlfile.ReadFile(p.KeyFile())
		if err != nil {
			return nil, err
		}
	}
	p.document, err = policy.NewDocument(filepath.Dir(path), content)
	if err != nil {
		return nil, err
	}
	if _, err := p.HideSecrets(p.document); err != nil {
		return nil, err
	}
	if rowsPath := p.Lookup.File(); rowsPath != "" {
		p.rows, err = policy.ReadRows(rowsPath)
	}
	return p, err
}

// invalidPolicy names the file in front of its problems.
func (n *node) invalidPolicy(err error) error {
	if errors.As(err, new(yamlfile.Problems)) {
		return fmt.Errorf("%s is not a valid policy:\n%w", n.PolicyFile, err)
	}
	return err
}

func (n *node) startFile(ctx context.Context, p *parsedPolicy) (tasks []func(context.Context), err error) {
	f := &policyFile{node: n, cancel: func() {}}
	if err := f.enforce(ctx, p); err != nil {
		return nil, n.invalidPolicy(err)
	}
	loaded := []filewatch.File{{Path: f.PolicyFile, Content: p.content}}
	if p.KeyFile() != "" {
		loaded = append(loaded, filewatch.File{Path: p.KeyFile(), Content: p.keys})
	}
	return append(tasks, func(ctx context.Context) { f.follow(ctx, loaded) }, f.followRows, f.catchUp), nil
}

func (f *policyFile) load(ctx context.Context, content []byte) error {
	p, err := parsePolicy(f.PolicyFile, content)
	if err != nil {
		return err
	}
	if err := f.policy.Accepts(p.Policy); err != nil {
		return err
	}
	before, _ := f.policy.Engine.Policy()
	if err := f.enforce(ctx, p); err != nil {
		return err
	}
	for _, change := range policy.Diff(before, p.Policy) {
		if change.Budget != "" {
			f.events.Warning(event.PolicyWarning)("what was used of a budget no longer counts: " + change.String())
		}
	}
	return nil
}

// enforce fails if the database refuses the file, but not if the database is down.
func (f *policyFile) enforce(ctx context.Context, p *parsedPolicy) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.cancel()
	patience := longRecordTime
	if f.Control.isRemote() || len(p.rows) > manyRowsSize {
		patience = shortRecordTime
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	version := fleet.Version{Document: p.document}
	version.Number, err = f.record(ctx, p.document, p.rows)
	if isRefusal(err) {
		return err
	}
	if err != nil {
		f.events.Warning(
			event.PolicyWarning,
		)(
			"the file is enforced as version 0 until it has been recorded: " + err.Error(),
		)
	}
	f.loads++
	if err := f.follower.Pin(version, p.rows); err != nil {
		return err
	}
	f.version = version
	f.rowsPath = p.Lookup.File()
	f.keyPath = p.KeyFile()
	f.rows = p.rows
	if version.Number != 0 {
		f.recorded = f.loads
	}
	return nil
}

// isRefusal tells a database that will not take the file from one that cannot for now.
func isRefusal(err error) bool { return errors.As(err, new(*control.Refusal)) }

func (f *policyFile) record(ctx context.Context, d policy.Document, rows []byte) (int64, error) {
	done, err := f.plane.RecordFile(ctx, d, rows)
	if err != nil {
		return 0, err
	}
	if done.RowsRefused != nil {
		f.events.Warning(
			event.PolicyWarning,
		)(
			"nodes that follow this one do not get the lookup's rows: " + done.RowsRefused.Error(),
		)
	}
	return done.Version, nil
}

// follow keeps the last good policy whenever the file is not one.
func (f *policyFile) follow(ctx context.Context, loaded []filewatch.File) {
	filewatch.Source{List: f.watched, Read: f.readWatched}.Follow(ctx, loaded, func(files []filewatch.File, err error) {
		if err == nil {
			err = f.load(ctx, files[0].Content)
		}
		if _, version := f.policy.Engine.Policy(); err != nil {
			f.events.Emit(
				slog.LevelError,
				event.PolicyRejected,
				slog.String("file", f.PolicyFile),
				slog.Int64("keeping_version", version),
				brief(err),
			)
		}
	})
}

// watched lists the policy and its key file, so that a key which leaves that file stops working.
func (f *policyFile) watched() ([]string, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.keyPath == "" {
		return []string{f.PolicyFile}, nil
	}
	return []string{f.PolicyFile, f.keyPath}, nil
}

// readWatched leaves an unreadable key file for the load to report, since the policy may no longer name it.
func (f *policyFile) readWatched(path string) ([]byte, error) {
	content, err := yamlfile.ReadFile(path)
	if path != f.PolicyFile {
		return content, nil
	}
	return content, err
}

func (f *policyFile) followRows(ctx context.Context) {
	source := filewatch.Source{Read: policy.ReadRows, List: func() ([]string, error) {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.rowsPath == "" {
			return nil, nil
		}
		return []string{f.rowsPath}, nil
	}}
	source.Follow(ctx, nil, func(files []filewatch.File, err error) {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.rowsPath == "" || err == nil && (len(files) == 0 || files[0].Path != f.rowsPath) {
			return
		}
		if err == nil && !bytes.Equal(files[0].Content, f.rows) {
			err = f.follower.PinRows(files[0].Content)
			if err == nil {
				f.rows = files[0].Content
				f.loads = f.loads + 1
			}
		}
		reload.AnnounceRows(f.events, f.rowsPath, f.policy.Engine.Plan().Enforced.Lookup.Len(), err)
		if err == nil {
			reload.WarnOfRows(f.events, f.policy.Engine.Plan().Enforced.Lookup)
		}
	})
}

// catchUp records what the node runs and the database lacks.
func (f *policyFile) catchUp(ctx context.Context) {
	for sleep.For(ctx, 250*time.Millisecond) == nil {
		attempt, cancel := context.WithCancel(ctx)
		f.mu.Lock()
		version, rows, loads, behind := f.version, f.rows, f.loads, f.recorded != f.loads
		f.cancel = cancel
		f.mu.Unlock()
		if behind {
			number, err := f.record(attempt, version.Document, rows)
			f.mu.Lock()
			if isRefusal(err) && f.loads == loads {
				// The fleet keeps its policy, and asking again is of no use until the file changes.
				f.recorded = loads
				f.events.Emit(
					slog.LevelError,
					event.PolicyRejected,
					slog.String("file", f.PolicyFile),
					slog.Int64("keeping_version", version.Number),
					brief(err),
				)
			}
			if err == nil && f.loads == loads {
				f.recorded = loads
				f.version.Number = number
				if number != version.Number {
					_ = f.follower.Pin(f.version, rows) // only its number is new
				}
			}
			f.mu.Unlock()
		}
		cancel()
	}
}
