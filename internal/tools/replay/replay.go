// Package replay runs logs through the engine, in the logs' own time.
package replay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/tools/logfile"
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

// Reading says how to read logs.
type Reading struct {
	Format    logfile.Format
	DateOrder logfile.DateOrder
	Costs     []CostColumns
	// Reorder is how far a line may lie behind the newest before it.
	Reorder time.Duration
}

// Options configure a replay. Only Policy is required.
type Options struct {
	Policy *policy.Policy
	// Against is an older policy to compare it with.
	Against *policy.Policy
	Reading
	// Top is how many keys to list for each limit.
	Top     int
	MaxKeys int
}

// side is a policy with counters of its own.
type side struct {
	engine   *engine.Engine
	counters *memory.Store
	call     *engine.Call
	tally    *tally
}

type run struct {
	Options
	schema  *schema
	now     atomic.Int64
	request engine.Request
	// sides has Policy's, and then that of any Against.
	sides      []*side
	timeline   timeline
	comparison comparison
}

// Run merges the logs by time, ties in the order given, and decides each line.
func Run(ctx context.Context, options Options, logs []Log) (*Report, error) {
	policies := []*policy.Policy{options.Policy}
	if options.Against != nil {
		policies = append(policies, options.Against)
	}
	uncounted, err := checkCosts(options.Costs, policies)
	if err != nil {
		return nil, err
	}
	r := &run{Options: options, schema: newSchema(options.Costs, policies...)}
	for _, p := range policies {
		counters, err := memory.Open(memory.Options{Clock: r.now.Load, MaxKeys: options.MaxKeys})
		if err != nil {
			return nil, err
		}
		defer counters.Close()
		e := engine.New(engine.Options{Store: counters, Policy: p, Clock: r.now.Load})
		r.sides = append(r.sides, &side{e, counters, e.NewCall(), newTally(p)})
	}
	if err := r.each(
		ctx,
		r.schema,
		logs,
		r.sides[0].tally.skip,
		func(log string, e *logfile.Entry) error { return r.decide(ctx, log, e) },
	); err != nil {
		return nil, err
	}
	report := r.sides[0].tally.report(r.Top, append(uncounted, r.schema.warnings(r.Policy)...))
	report.timeline = r.timeline
	if r.Against != nil {
		report.Against = r.comparison.report(
			r.sides[1].tally.report(r.Top, nil),
			r.Top,
			policy.Diff(r.Against, r.Policy),
		)
		for _, warning := range r.schema.warnings(r.Against) {
			if report.Requests > 0 && !slices.Contains(report.Warnings, warning) {
				report.Warnings = append(report.Warnings, "for the old policy, "+warning)
			}
		}
	}
	return report, nil
}

// each visits the logs' entries in time order.
func (o Reading) each(
	ctx context.Context,
	s *schema,
	logs []Log,
	skip func(Skip),
	visit func(log string, e *logfile.Entry) error,
) error {
	var streams []*stream
	for _, log := range logs {
		reader, err := logfile.Open(
			log,
			logfile.Options{Format: o.Format, DateOrder: o.DateOrder, Fields: s.fields, Required: s.required},
		)
		if err != nil {
			return fmt.Errorf("%s: %w", log.Name, err)
		}
		streams = append(streams, &stream{name: log.Name, reader: reader, width: len(s.fields), span: o.Reorder})
	}
	return newPipeline().run(ctx, streams, func(c *chunk) error {
		for _, skipped := range c.skips {
			skip(skipped)
		}
		for i := range c.entries {
			if err := visit(c.logs[i], &c.entries[i]); err != nil {
				return err
			}
		}
		return nil
	})
}

// check keeps a line that only one policy can read from both, so that they see the same requests.
func (r *run) check(e *logfile.Entry) error {
	err := r.schema.fill(&r.request, e)
	for _, s := range r.sides {
		s.call.Request = r.request
		if err == nil && len(r.sides) > 1 {
			_, err = s.engine.Applying(s.call)
		}
	}
	return err
}

func (r *run) decide(ctx context.Context, log string, e *logfile.Entry) error {
	r.now.Store(e.Time)
	err := r.check(e)
	for i := 0; err == nil && i < len(r.sides); i++ {
		err = r.sides[i].engine.Decide(ctx, r.sides[i].call)
	}
	if err != nil {
		r.sides[0].tally.skip(Skip{File: log, Line: e.Line, Kind: Unreadable, Reason: err.Error()})
		return nil
	}
	next := &r.sides[0].call.Decision
	old := &r.sides[len(r.sides)-1].call.Decision
	r.timeline.add(e.Time, next.Allowed, old.Allowed)
	if next.Allowed && !old.Allowed {
		r.comparison.add(r.Against, old, engine.Difference{NewlyAdmitted: 1})
	} else if !next.Allowed && old.Allowed {
		r.comparison.add(r.Policy, next, engine.Difference{NewlyDenied: 1})
	}
	for _, s := range r.sides {
		if s.call.Decision.Degraded || s.counters.Uncounted() > 0 || s.counters.Evictions() != (store.Evictions{}) {
			return fmt.Errorf(
				"%s: at line %d too many counters are live for --max-keys %d; raise it",
				log,
				e.Line,
				cmp.Or(r.MaxKeys, memory.DefaultMaxKeys),
			)
		}
		s.tally.add(&s.call.Decision, e.Time)
		if err := s.finish(ctx, e.Values[r.schema.last+statusField].Text); err != nil {
			return err
		}
	}
	return nil
}

// finish ends a request as it begins, since a log does not say how long it ran.
func (s *side) finish(ctx context.Context, statusText string) error {
	if s.call.Decision.Ticket == "" {
		return nil
	}
	status, _ := strconv.Atoi(statusText)
	_, err := s.engine.Finish(ctx, s.call.Decision.Ticket, engine.Usage{Status: engine.KnownStatus(status)})
	if errors.Is(err, engine.ErrTicketGone) {
		return nil
	}
	return err
}
