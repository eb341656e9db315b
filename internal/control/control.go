// Package control is the control plane: versions, their rollout, exemptions,
// tables, tokens and the audit log, in SQLite or PostgreSQL.
//
// Each change is one transaction that first locks the plane's single row, and
// writes its audit entries before it commits. So changes have one order among any
// number of control planes, and none is stored without its entry.
package control

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode"
	"unicode/utf8"

	"golang.org/x/sync/singleflight"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/policy"
)

// DefaultMaxExemption is the longest that a temporary exemption may last.
const DefaultMaxExemption = 30 * 24 * time.Hour

// Options configure a Plane.
type Options struct {
	// Database is a postgres:// URL, or empty for SQLite in DataDir.
	Database, DataDir string
	// File is set if a policy file is the source of truth.
	File string
	// ReplaceVersion, if it is the enforced version, lets File take over from proposals or another file.
	ReplaceVersion int64
	// NodeName is that of the node that holds this control plane.
	NodeName string
	// RootToken is an admin's that is not in the database.
	RootToken    string
	MaxExemption time.Duration
	// History is how long counts of traffic are kept.
	History time.Duration
	Clock   func() time.Time
	// denialsSize replaces the default in tests.
	denialsSize int64
}

// Plane is safe for concurrent use.
type Plane struct {
	options Options
	db      database
	// schema is 0 until the database is ready.
	schema atomic.Int64
	// turn is held for a change, so that those of one process wait in order.
	turn     chan struct{}
	news     news
	waking   singleflight.Group
	refusals refusals
	marked   atomic.Int64

	mu       sync.Mutex
	compiled map[string]*policy.Policy
	release  cachedRelease

	stop    context.CancelFunc
	running sync.WaitGroup
}

// Open connects to nothing yet, so that a node can start while its database is down.
func Open(options Options) (*Plane, error) {
	db, err := openDatabase(options.Database, options.DataDir)
	if err != nil {
		return nil, err
	}
	options.History = cmp.Or(options.History, DefaultHistory)
	options.MaxExemption = cmp.Or(options.MaxExemption, DefaultMaxExemption)
	if options.Clock == nil {
		options.Clock = time.Now
	}
	p := &Plane{options: options, db: db, turn: make(chan struct{}, 1), compiled: map[string]*policy.Policy{}}
	p.news.start()
	var ctx context.Context
	ctx, p.stop = context.WithCancel(context.Background())
	p.running.Go(func() { p.keepUp(ctx) })
	return p, nil
}

// Close must come after the last call.
func (p *Plane) Close() error {
	p.stop()
	p.running.Wait()
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	p.sumUpRefusals(ctx, true)
	return p.db.Close()
}

// Prepare migrates the database, and gives a new one the starter policy. Every other call begins with it.
func (p *Plane) Prepare(ctx context.Context) error {
	if p.schema.Load() > 0 {
		return nil
	}
	end, err := p.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer end()
	if p.schema.Load() > 0 {
		return nil
	}
	schema, err := p.db.migrate(ctx, 0)
	if err == nil {
		_, err = p.db.ExecContext(
			ctx,
			`INSERT INTO plane (id, head) VALUES (1, $1) ON CONFLICT DO NOTHING`,
			asJSON{head{Epoch: rand.Text()}},
		)
	}
	if err == nil && p.options.File == "" {
		err = p.transact(ctx, system, (*tx).publishStarter)
	}
	if err != nil {
		// On a full disk, nodes can still fetch the policy, and tokens still work.
		schema = p.db.readableSchema(ctx)
	}
	if schema == 0 {
		return fmt.Errorf("prepare %s: %w", cmp.Or(p.db.file, "PostgreSQL"), err)
	}
	p.schema.Store(schema)
	return nil
}

func (p *Plane) now() time.Time { return p.options.Clock().UTC().Truncate(time.Microsecond) }

// Refusal is a call that the control plane understood and would not carry out. It changed nothing.
type Refusal struct {
	// Status is HTTP's.
	Status   int
	Detail   string
	Problems yamlfile.Problems
}

func (r *Refusal) Error() string { return r.Detail }

func refusal(status int, format string, args ...any) error {
	return &Refusal{Status: status, Detail: fmt.Sprintf(format, args...)}
}

func invalid(format string, args ...any) error {
	return refusal(http.StatusBadRequest, format, args...)
}

func conflict(format string, args ...any) error { return refusal(http.StatusConflict, format, args...) }

func forbidden(format string, args ...any) error {
	return refusal(http.StatusForbidden, format, args...)
}

func invalidPolicy(err error) error {
	if problems, ok := errors.AsType[yamlfile.Problems](err); ok {
		return &Refusal{
			Status:   http.StatusBadRequest,
			Detail:   "the policy is not valid: " + problems[0].String(),
			Problems: problems,
		}
	}
	return err
}

const (
	maxReasonSize = 2000
	maxNameSize   = 200
)

// checkText allows line ends, as a commit's message has them.
func checkText(what, text string, longest int) error {
	if len(text) > longest {
		return invalid("the %s is longer than %d bytes", what, longest)
	}
	if !utf8.ValidString(text) ||
		strings.ContainsFunc(text, func(r rune) bool { return unicode.IsControl(r) && !unicode.IsSpace(r) }) {
		return invalid("the %s has a control character, or is not UTF-8", what)
	}
	return nil
}

func checkReason(reason string) error {
	if strings.TrimSpace(reason) == "" {
		return invalid("give a reason")
	}
	return checkText("reason", reason, maxReasonSize)
}

// storable makes any text fit for a column, where it cannot be refused.
func storable(text string, longest int) string {
	return strings.ReplaceAll(strings.ToValidUTF8(text[:min(len(text), longest)], "\ufffd"), "\x00", "\ufffd")
}
