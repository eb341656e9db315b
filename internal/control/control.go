// Package control is the control plane. It keeps the policy's versions and their rollout,
// exemptions, tables, tokens, the nodes' reports and the audit log, in SQLite or PostgreSQL.
//
// Plane is a facade. Each of its methods checks its arguments, opens a transaction, and calls the
// package below this one that owns the subject. Those methods are in policy.go, callers.go,
// fleet.go, insight.go and operate.go. transaction.go runs the transactions, and types.go gives the
// subjects' data types their names in this package.
//
// Each change is one transaction, which first locks the single row of the table plane, and writes
// its audit entries before it commits. So changes have one order among any number of control
// planes, and no change is stored without its entry.
package control

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/denials"
	"github.com/weirhq/weir/internal/control/policyfile"
	"github.com/weirhq/weir/internal/control/rollout"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/tables"
	"github.com/weirhq/weir/internal/control/traffic"
	"github.com/weirhq/weir/internal/control/versions"
	"github.com/weirhq/weir/internal/control/watch"
)

const (
	// DefaultMaxExemption is the default of Options.MaxExemption.
	DefaultMaxExemption = 30 * 24 * time.Hour
	// DefaultHistory is the default of Options.History.
	DefaultHistory = 30 * 24 * time.Hour
)

const (
	// pollEvery is how soon a change made through another control plane shows in this one.
	pollEvery   = 100 * time.Millisecond
	pollTimeout = 10 * time.Second
	pruneEvery  = time.Minute
)

// Options configure a Plane.
type Options struct {
	// Database is a postgres:// URL, or empty for a SQLite file in DataDir.
	Database, DataDir string
	// File is the path of the policy file, if that is the source of truth in place of proposals.
	File string
	// ReplaceVersion, if it is the number of the enforced version, lets File replace a policy that
	// came from proposals or from another file.
	ReplaceVersion int64
	// NodeName is the name of the node that holds this control plane.
	NodeName string
	// RootToken is an admin's token that is not stored in the database.
	RootToken string
	// MaxExemption is the longest that a temporary exemption may last.
	MaxExemption time.Duration
	// History is how long counts of traffic are kept.
	History time.Duration
	// Clock defaults to time.Now.
	Clock func() time.Time
	// denialsSize is how many bytes of denials are kept. Only tests set it.
	denialsSize int64
}

// Plane is a control plane. It is safe for concurrent use.
//
// A method that takes a context blocks while it uses the database. If the method declines a call,
// it returns a *Refusal and changes nothing. Any other error is a failure, for which see
// IsUnavailable. A method that takes an Actor records that actor in the audit log. The caller must
// already have checked that the actor's role allows the call.
type Plane struct {
	options Options
	db      *db.DB
	file    policyfile.Source
	// schema is the number of the database's schema, or 0 until Prepare has succeeded.
	schema atomic.Int64
	// changeLock is held during a change, so that this process's changes wait in order. It is a
	// channel, so that a wait can be cancelled.
	changeLock chan struct{}

	policies versions.Cache
	watchers *watch.Hub
	refusals audit.Throttle
	// marked counts the denials that were marked as wrong through this Plane.
	marked atomic.Int64

	stop    context.CancelFunc
	running sync.WaitGroup
}

// Open returns a Plane, which the caller must close. It does not connect to the database yet, so a
// node can start while its database is down.
func Open(options Options) (*Plane, error) {
	database, err := db.Open(options.Database, options.DataDir)
	if err != nil {
		return nil, err
	}
	options.History = cmp.Or(options.History, DefaultHistory)
	options.MaxExemption = cmp.Or(options.MaxExemption, DefaultMaxExemption)
	options.denialsSize = cmp.Or(options.denialsSize, denials.DefaultMaxSize)
	if options.Clock == nil {
		options.Clock = time.Now
	}
	p := &Plane{options: options, db: database, changeLock: make(chan struct{}, 1)}
	p.file = policyfile.Source{
		Path:           options.File,
		NodeName:       options.NodeName,
		ReplaceVersion: options.ReplaceVersion,
		OnSQLite:       database.IsSQLite(),
	}
	p.watchers = watch.NewHub(p.read)
	ctx, stop := context.WithCancel(context.Background())
	p.stop = stop
	p.running.Go(func() { p.maintain(ctx) })
	return p, nil
}

// Close stops the background work, and closes the database. Call it after all other calls have
// ended.
func (p *Plane) Close() error {
	p.stop()
	p.running.Wait()
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	p.sumUpRefusals(ctx, true)
	return p.db.Close()
}

// Prepare migrates the database, and gives a new database the starter policy unless there is a
// policy file. Once it has succeeded, it does nothing. Other methods call it as needed.
func (p *Plane) Prepare(ctx context.Context) error {
	if p.schema.Load() > 0 {
		return nil
	}
	unlock, err := p.lockChanges(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if p.schema.Load() > 0 {
		return nil
	}
	schema, err := p.db.Migrate(ctx, 0)
	if err == nil {
		const insert = `INSERT INTO plane (id, head) VALUES (1, $1) ON CONFLICT DO NOTHING`
		_, err = p.db.ExecContext(ctx, insert, db.JSON(state.Head{Epoch: rand.Text()}))
	}
	if err == nil && p.options.File == "" {
		err = p.transact(ctx, access.System, func(tx *state.Tx) error { return p.rollouts(tx).PublishStarter() })
	}
	if err != nil {
		// On a full disk, nodes can still fetch the policy, and tokens still work.
		schema = p.readableSchema(ctx)
	}
	if schema == 0 {
		return fmt.Errorf("prepare %s: %w", cmp.Or(p.db.File(), "PostgreSQL"), err)
	}
	p.schema.Store(schema)
	return nil
}

// readableSchema returns the schema of a SQLite database that can be used without a write first,
// and otherwise 0. Such a database has had every migration, and has an enforced version.
func (p *Plane) readableSchema(ctx context.Context) (schema int64) {
	if !p.db.HasFile() {
		return 0
	}
	var head state.Head
	row := p.db.QueryRowContext(ctx, `SELECT head, (SELECT max(version_id) FROM weir_migrations) FROM plane`)
	if row.Scan(db.JSON(&head), &schema) != nil || head.Enforced == 0 || !p.db.IsLatestSchema(schema) {
		return 0
	}
	return schema
}

// ReconnectAfter closes the idle connections after the failed write that returned failure, where
// that helps the database to recover once its disk is writable again.
func (p *Plane) ReconnectAfter(failure error) { p.db.ReconnectAfter(failure) }

// IsUnavailable reports whether a Plane's error means that its database cannot be reached, is busy,
// or cannot be written for now. Only then may a retry succeed.
func IsUnavailable(err error) bool { return db.IsUnavailable(err) }

// maintain runs until ctx ends. It passes other control planes' changes on to the polling nodes,
// audits the counts of refused calls, and deletes old data. Its reads also apply scheduled versions
// and expiries whose time has come.
func (p *Plane) maintain(ctx context.Context) {
	prunedAt := time.Now()
	for sleep.For(ctx, pollEvery) == nil {
		if p.schema.Load() == 0 {
			continue
		}
		ctx, cancel := context.WithTimeout(ctx, pollTimeout)
		// A failure needs no report here, since each node's poll gets the same error.
		_ = p.read(ctx, func(tx *state.Tx) error {
			if tx.Err() == nil {
				p.watchers.Publish(&tx.Head)
			}
			return nil
		})
		p.sumUpRefusals(ctx, false)
		if time.Since(prunedAt) >= pruneEvery {
			prunedAt = time.Now()
			_ = p.prune(ctx) // The next round tries again.
		}
		cancel()
	}
}

// prune deletes the traffic and the denials that are older than Options.History.
func (p *Plane) prune(ctx context.Context) error {
	return p.change(ctx, access.System, func(tx *state.Tx) error {
		traffic.Prune(tx, p.options.History)
		denials.Prune(tx, p.options.History)
		return nil
	})
}

// now returns the time with the precision that the database stores.
func (p *Plane) now() time.Time { return p.options.Clock().UTC().Truncate(time.Microsecond) }

// These methods bind the stores of the subpackages to one transaction.

func (p *Plane) versions(tx *state.Tx) versions.Store { return versions.NewStore(tx, &p.policies) }

func (p *Plane) denials(tx *state.Tx) denials.Store { return denials.NewStore(tx, p.versions(tx)) }

func (p *Plane) tables(tx *state.Tx) tables.Store {
	return tables.NewStore(tx, p.versions(tx), p.options.File != "")
}

func (p *Plane) rollouts(tx *state.Tx) rollout.Manager {
	return rollout.NewManager(tx, p.versions(tx), p.tables(tx))
}
