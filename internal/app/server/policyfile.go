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
	"github.com/weirhq/weir/internal/frontend/admin/advice"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/reload"
)

// A newly loaded policy file waits this long for the database to give it a version number. After
// that, it is enforced as version 0 until it gets a number. shortRecordTime applies where recording
// may well be slow: with PostgreSQL, or with more than manyRowsSize bytes of lookup rows.
const (
	shortRecordTime = 3 * time.Second
	longRecordTime  = 30 * time.Second
	manyRowsSize    = 1 << 20
)

// policyFile makes a node enforce its --policy file, reloads the file when it changes, and records
// each valid load as a version in the control plane.
type policyFile struct {
	*node
	// mu guards the fields below.
	mu      sync.Mutex
	version fleet.Version
	// rowsPath is the lookup's file, or empty if it has none. rows is its last valid content.
	rowsPath string
	rows     []byte
	// keyPath is empty unless the policy names a file of JWT keys.
	keyPath string
	// loads counts the changes to the policy and its rows. recorded is the value of loads for the
	// last change that the database has stored or refused.
	loads, recorded int
	// cancel stops the background attempt to record the policy in the database. It is called when a
	// newer load of the file makes the attempt obsolete.
	cancel context.CancelFunc
}

// parsedPolicy is a policy file's content, as the node enforces it and as the database stores it.
type parsedPolicy struct {
	*policy.Policy
	content  []byte
	document policy.Document
	// rows is the content of the lookup's file, if it has one.
	rows []byte
	// keys is the content of the file of JWT keys, if the policy names one.
	keys []byte
}

// parsePolicy parses the content of the policy file at path, and reads the files that the policy
// names.
func parsePolicy(path string, content []byte) (_ *parsedPolicy, err error) {
	p := &parsedPolicy{content: content}
	p.Policy, err = policy.ParseIn(filepath.Dir(path), content)
	if err != nil {
		return nil, err
	}
	// Reading the keys before NewDocument does means that no later change to them can be missed.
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

// invalidPolicy puts the file's name in front of a list of mistakes. It returns any other error
// unchanged.
func (n *node) invalidPolicy(err error) error {
	if errors.As(err, new(yamlfile.Problems)) {
		return fmt.Errorf("%s is not a valid policy:\n%w", n.PolicyFile, err)
	}
	return err
}

// startFile enforces the policy file's first content. It returns the background tasks that reload
// the file and its rows, and that record them.
func (n *node) startFile(ctx context.Context, p *parsedPolicy) (tasks []func(context.Context), err error) {
	f := &policyFile{node: n, cancel: func() {}}
	if err := f.enforce(ctx, p); err != nil {
		return nil, n.invalidPolicy(err)
	}
	loaded := []filewatch.File{{Path: f.PolicyFile, Content: p.content}}
	if p.KeyFile() != "" {
		loaded = append(loaded, filewatch.File{Path: p.KeyFile(), Content: p.keys})
	}
	followPolicy := func(ctx context.Context) { f.follow(ctx, loaded) }
	return append(tasks, followPolicy, f.followRows, f.catchUp), nil
}

// load parses and enforces new content of the file, and warns of each budget that starts afresh.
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
			f.warn("what was used of a budget no longer counts: " + change.String())
		}
	}
	return nil
}

// enforce records a policy in the database, and makes the node run it. It fails if the database
// refuses the file, but not if the database is down.
func (f *policyFile) enforce(ctx context.Context, p *parsedPolicy) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.cancel()
	timeout := longRecordTime
	if f.Control.isRemote() || len(p.rows) > manyRowsSize {
		timeout = shortRecordTime
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	version := fleet.Version{Document: p.document}
	version.Number, err = f.record(ctx, p.document, p.rows)
	if isRefusal(err) {
		return err
	}
	if err != nil {
		f.warn("the file is enforced as version 0 until it has been recorded: " + err.Error())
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

// isRefusal reports whether the database has refused the file, as opposed to being unable to store
// it for now.
func isRefusal(err error) bool { return errors.As(err, new(*control.Refusal)) }

// record stores a document and its lookup's rows in the control plane, and returns the version's
// number.
func (f *policyFile) record(ctx context.Context, d policy.Document, rows []byte) (int64, error) {
	done, err := f.plane.RecordFile(ctx, d, rows)
	if err != nil {
		return 0, err
	}
	if done.RowsRefused != nil {
		f.warn("nodes that follow this one do not get the lookup's rows: " + done.RowsRefused.Error())
	}
	return done.Version, nil
}

// follow reloads the policy whenever its files differ from loaded, until ctx ends. While the file
// is not valid, the node keeps the last valid policy.
func (f *policyFile) follow(ctx context.Context, loaded []filewatch.File) {
	source := filewatch.Source{List: f.watched, Read: f.readWatched}
	source.Follow(ctx, loaded, func(files []filewatch.File, err error) {
		if err == nil {
			err = f.load(ctx, files[0].Content)
		}
		if err != nil {
			_, version := f.policy.Engine.Policy()
			f.reportRejected(err, version)
		}
	})
}

func (f *policyFile) warn(text string) { f.events.Warning(event.PolicyWarning)(text) }

// reportRejected emits the event which says that the file was not accepted, and which version
// stays.
func (f *policyFile) reportRejected(err error, keeping int64) {
	file := slog.String("file", f.PolicyFile)
	cause := brief(errors.New(advice.Describe(err)))
	f.events.Emit(slog.LevelError, event.PolicyRejected, file, slog.Int64("keeping_version", keeping), cause)
}

// watched returns the paths of the policy and of its file of JWT keys, so that a key which is
// removed from that file stops working.
func (f *policyFile) watched() ([]string, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.keyPath == "" {
		return []string{f.PolicyFile}, nil
	}
	return []string{f.PolicyFile, f.keyPath}, nil
}

// readWatched reads a watched file. It ignores an error from the file of keys, since the policy may
// no longer name that file. If the policy still does, load reports the error.
func (f *policyFile) readWatched(path string) ([]byte, error) {
	content, err := yamlfile.ReadFile(path)
	if path != f.PolicyFile {
		return content, nil
	}
	return content, err
}

// followRows reloads the lookup's file whenever it changes, until ctx ends.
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
				f.loads++
			}
		}
		reload.AnnounceRows(f.events, f.rowsPath, f.policy.Engine.Plan().Enforced.Lookup.Len(), err)
		if err == nil {
			reload.WarnOfRows(f.events, f.policy.Engine.Plan().Enforced.Lookup)
		}
	})
}

// catchUp runs until ctx ends. It records in the database whatever the node enforces and the
// database lacks, as after an outage of the database or a change to the lookup's file.
func (f *policyFile) catchUp(ctx context.Context) {
	for sleep.For(ctx, 250*time.Millisecond) == nil {
		f.recordIfBehind(ctx)
	}
}

// recordIfBehind makes one attempt to record the last load, unless that is recorded already. It
// does not hold f.mu meanwhile, and drops the result if another load has come since.
func (f *policyFile) recordIfBehind(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	f.mu.Lock()
	version := f.version
	rows := f.rows
	loads := f.loads
	isBehind := f.recorded != loads
	f.cancel = cancel
	f.mu.Unlock()
	if !isBehind {
		return
	}

	number, err := f.record(ctx, version.Document, rows)
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.loads != loads {
		return
	}
	if isRefusal(err) {
		// The database refused the file, so the fleet keeps its policy. A retry is of no use until
		// the file changes.
		f.recorded = loads
		f.reportRejected(err, version.Number)
	} else if err == nil {
		f.recorded = loads
		f.version.Number = number
		if number != version.Number {
			_ = f.follower.Pin(f.version, rows) // Only the number is new, and the rest was accepted before.
		}
	}
}
