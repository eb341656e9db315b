package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/engine"
	"github.com/weirhq/weir/internal/event"
	"github.com/weirhq/weir/internal/fleet"
	"github.com/weirhq/weir/internal/live"
	"github.com/weirhq/weir/internal/policy"
	"github.com/weirhq/weir/internal/sleep"
	"github.com/weirhq/weir/internal/watch"
	"github.com/weirhq/weir/internal/yamlfile"
)

// recordTime is the longest that a file waits for its number. It is then enforced as version 0 until it has one.
const recordTime = 3 * time.Second

// policyFile keeps a node on its --policy file, and has each good load recorded.
type policyFile struct {
	*node
	mu      sync.Mutex
	version fleet.Version
	// lookup is nil unless the rows are in a file, whose last good content is rows.
	lookup       *policy.Lookup
	rows         []byte
	rowsRecorded bool
}

func (n *node) startFile(ctx context.Context) (tasks []func(context.Context), err error) {
	f := &policyFile{node: n}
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

func (f *policyFile) load(ctx context.Context, content []byte) error {
	p, err := policy.ParseIn(filepath.Dir(f.PolicyFile), content)
	if err != nil {
		return err
	}
	var version fleet.Version
	if version.Document, err = policy.NewDocument(filepath.Dir(f.PolicyFile), content); err != nil {
		return err
	}
	var rows []byte
	if p.Lookup.File() == "" {
		p.Lookup = nil
	} else if rows, err = policy.ReadRows(p.Lookup.File()); err != nil {
		return err
	}
	if err := f.policy.Accepts(p); err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if version.Number, err = f.record(ctx, version.Document); errors.As(err, new(*control.Refusal)) {
		return err
	} else if err != nil {
		f.events.Warning(event.PolicyWarning)("the file is enforced as version 0 until it can be recorded: " + err.Error())
	}
	if err = f.follower.Pin(version, rows); err == nil {
		f.version, f.lookup, f.rows, f.rowsRecorded = version, p.Lookup, rows, false
	}
	return err
}

func (f *policyFile) record(ctx context.Context, d policy.Document) (int64, error) {
	if strings.Contains(f.Control.Database, "://") {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, recordTime)
		defer cancel()
	}
	return f.plane.RecordFile(ctx, d)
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
		if path := f.rowsPath(); path != "" {
			return []string{path}, nil
		}
		return nil, nil
	}}
	source.Follow(ctx, nil, func(files []watch.File, err error) {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.lookup == nil || err == nil && (len(files) == 0 || files[0].Path != f.lookup.File()) {
			return
		}
		if err == nil {
			err = f.follower.PinRows(files[0].Content)
		}
		if err == nil {
			f.rows, f.rowsRecorded = files[0].Content, false
		}
		live.AnnounceRows(f.events, f.lookup.File(), f.policy.Engine.Plan().Enforced.Lookup.Len(), err)
	})
}

func (f *policyFile) rowsPath() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.lookup.File()
}

// catchUp records what the node runs and the database lacks.
func (f *policyFile) catchUp(ctx context.Context) {
	for sleep.For(ctx, 250*time.Millisecond) == nil {
		f.mu.Lock()
		if v := f.version; v.Number == 0 {
			if v.Number, _ = f.record(ctx, v.Document); v.Number != 0 && f.follower.Pin(v, f.rows) == nil {
				f.version = v
			}
		}
		lookup, rows, isNew := f.lookup, f.rows, f.lookup != nil && !f.rowsRecorded
		f.rowsRecorded = true
		if f.mu.Unlock(); !isNew {
			continue
		}
		if err := f.plane.RecordFileRows(ctx, lookup, rows); errors.As(err, new(*control.Refusal)) {
			f.events.Warning(event.PolicyWarning)("nodes that follow this one do not get the lookup's rows: " + err.Error())
		} else if err != nil {
			f.mu.Lock()
			f.rowsRecorded = false
			f.mu.Unlock()
		}
	}
}

func (n *node) announce(v engine.Version) {
	n.events.Emit(slog.LevelInfo, event.PolicyLoaded,
		slog.String("source", cmp.Or(n.PolicyFile, "control")), slog.Int64("version", v.Number), slog.Int("limits", len(v.Limits)))
	var warnings []string
	for _, warning := range v.Warnings {
		warnings = append(warnings, warning.String())
	}
	for _, l := range v.AllLimits() {
		if gaps := v.Gaps(l); gaps != nil {
			warnings = append(warnings, fmt.Sprintf("limit %q: %s", l.Name, strings.Join(gaps, "; ")))
		}
	}
	n.warn(warnings)
}

func (n *node) warn(warnings []string) {
	const most = 20
	if len(warnings) > most {
		warnings = append(warnings[:most:most], fmt.Sprintf("and %d more, which `weir validate` shows", len(warnings)-most))
	}
	for _, warning := range warnings {
		n.events.Emit(slog.LevelWarn, event.PolicyWarning, slog.String("warning", warning))
	}
}

func brief(err error) slog.Attr { return slog.String("error", fmt.Sprintf("%.2000s", err)) }
