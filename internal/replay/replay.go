// Package replay runs logs through the engine, in the logs' own time.
package replay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/engine"
	"github.com/weirhq/weir/internal/logfile"
	"github.com/weirhq/weir/internal/policy"
	"github.com/weirhq/weir/internal/store/memory"
)

// Defaults of Options.
const (
	DefaultReorder = 2 * time.Minute
	DefaultTop     = 10
)

// Log is a named stream.
type Log struct {
	Name string
	io.Reader
}

// Options configure a replay. Only Policy is required.
type Options struct {
	Policy    *policy.Policy
	Format    logfile.Format
	DateOrder logfile.DateOrder
	Costs     []CostColumns
	// Reorder is how far a line may lie behind the newest before it.
	Reorder time.Duration
	// Top is how many keys to list for each limit.
	Top     int
	MaxKeys int
}

type run struct {
	Options
	schema   *schema
	now      atomic.Int64
	engine   *engine.Engine
	counters *memory.Store
	call     *engine.Call
	tally    *tally
}

// Run merges the logs by time, ties in the order given, and decides each line.
func Run(ctx context.Context, options Options, logs []Log) (*Report, error) {
	r := &run{Options: options, schema: newSchema(options.Policy, options.Costs), tally: newTally(options.Policy)}
	counters, err := memory.Open(memory.Options{Clock: r.now.Load, MaxKeys: options.MaxKeys})
	if err != nil {
		return nil, err
	}
	defer counters.Close()
	r.engine = engine.New(engine.Options{Store: counters, Policy: r.Policy, Clock: r.now.Load})
	r.counters, r.call = counters, r.engine.NewCall()

	var streams []*stream
	for _, log := range logs {
		reader, err := logfile.Open(log, logfile.Options{Format: r.Format, DateOrder: r.DateOrder, Fields: r.schema.fields, Required: r.schema.required})
		if err != nil {
			return nil, fmt.Errorf("%s: %w", log.Name, err)
		}
		streams = append(streams, &stream{name: log.Name, reader: reader, width: len(r.schema.fields), span: r.Reorder})
	}
	if err := newPipeline().run(ctx, streams, func(c *chunk) error { return r.take(ctx, c) }); err != nil {
		return nil, err
	}
	return r.tally.report(r.Top, r.schema.warnings()), nil
}

func (r *run) take(ctx context.Context, c *chunk) error {
	for _, skipped := range c.skips {
		r.tally.skip(skipped)
	}
	for i := range c.entries {
		if err := r.decide(ctx, c.logs[i], &c.entries[i]); err != nil {
			return err
		}
	}
	return nil
}

func (r *run) decide(ctx context.Context, log string, e *logfile.Entry) error {
	r.now.Store(e.Time)
	err := r.schema.fill(&r.call.Request, e)
	if err == nil {
		err = r.engine.Decide(ctx, r.call)
	}
	if err != nil {
		r.tally.skip(Skip{File: log, Line: e.Line, Kind: Unreadable, Reason: err.Error()})
		return nil
	}
	d := &r.call.Decision
	if d.Degraded || r.counters.Uncounted() > 0 {
		return fmt.Errorf("%s: at line %d too many counters are live for --max-keys %d; raise it", log, e.Line, cmp.Or(r.MaxKeys, memory.DefaultMaxKeys))
	}
	r.tally.add(d, e.Time)
	if d.Ticket == "" {
		return nil
	}
	// A log does not say how long a request ran, so it ends as it begins.
	status, _ := strconv.Atoi(e.Values[r.schema.status].Text)
	if _, err = r.engine.Finish(ctx, d.Ticket, engine.Usage{Status: engine.KnownStatus(status)}); errors.Is(err, engine.ErrTicketGone) {
		return nil
	}
	return err
}
