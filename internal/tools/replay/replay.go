// Package replay runs request logs through a policy, with the logs' timestamps as the clock. Run
// reports who would have been denied, and Suggest proposes a policy.
//
// order.go sorts and merges the logs, pipeline.go reads them in the background, and schema.go and
// costs.go turn entries into requests. replay.go decides the requests. tally.go, timeline.go and
// compare.go count the decisions, and report.go and html.go print them. suggest.go searches for a
// rate over the requests that traffic.go holds in memory.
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

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/tools/logfile"
)

// These are the usual values for Options.Reorder and Options.Top. Run does not apply them itself.
const (
	DefaultReorder = 2 * time.Minute
	DefaultTop     = 10
)

// Log is the content of one log, with the name that reports use for it.
type Log struct {
	Name string
	io.Reader
}

// ReadOptions tell Run and Suggest how to read logs.
type ReadOptions struct {
	Format    logfile.Format
	DateOrder logfile.DateOrder
	// Costs names the fields that hold each request's costs.
	Costs []CostColumns
	// Reorder is how much older than the newest line so far a line may be. An older line is skipped
	// as late.
	Reorder time.Duration
}

// Options configure a replay. Only Policy is required.
type Options struct {
	Policy *policy.Policy
	// Against, if set, is an older policy to compare Policy with.
	Against *policy.Policy
	ReadOptions
	// Top is how many keys to list for each limit.
	Top int
	// MaxKeys bounds the live counters of each policy. Zero means memory.DefaultMaxKeys.
	MaxKeys int
}

// policyRun holds the engine, the counters and the tally of one policy in a replay.
type policyRun struct {
	engine   *engine.Engine
	counters *memory.Store
	call     *engine.Call
	tally    *tally
}

// run is the state of one call to Run.
type run struct {
	Options
	schema  *schema
	now     atomic.Int64
	request decision.Request
	// policyRuns has Policy first, and then Against if it is set.
	policyRuns []*policyRun
	timeline   timeline
	comparison comparison
}

// Run merges the logs by time and decides each line, and blocks until the logs end. Lines with
// equal times are taken in the order of logs. Unreadable and late lines are skipped and counted in
// the report. Run fails if a log cannot be read, or if the counters exceed MaxKeys.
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
		r.policyRuns = append(r.policyRuns, &policyRun{e, counters, e.NewCall(), newTally(p)})
	}
	decide := func(log string, e *logfile.Entry) error { return r.decide(ctx, log, e) }
	if err := r.forEachEntry(ctx, r.schema, logs, r.policyRuns[0].tally.skip, decide); err != nil {
		return nil, err
	}
	report := r.policyRuns[0].tally.report(r.Top, append(uncounted, r.schema.warnings(r.Policy)...))
	report.timeline = r.timeline
	if r.Against != nil {
		oldReport := r.policyRuns[1].tally.report(r.Top, nil)
		report.Against = r.comparison.report(oldReport, r.Top, policy.Diff(r.Against, r.Policy))
		for _, warning := range r.schema.warnings(r.Against) {
			if report.Requests > 0 && !slices.Contains(report.Warnings, warning) {
				report.Warnings = append(report.Warnings, "for the old policy, "+warning)
			}
		}
	}
	return report, nil
}

// forEachEntry calls visit for the logs' entries in time order, and skip for each line that is
// unreadable or late.
func (o ReadOptions) forEachEntry(
	ctx context.Context,
	s *schema,
	logs []Log,
	skip func(Skip),
	visit func(log string, e *logfile.Entry) error,
) error {
	options := logfile.Options{Format: o.Format, DateOrder: o.DateOrder, Fields: s.fields, Required: s.required}
	var streams []*stream
	for _, log := range logs {
		reader, err := logfile.Open(log, options)
		if err != nil {
			return fmt.Errorf("%s: %w", log.Name, err)
		}
		sorted := &stream{name: log.Name, reader: reader, fieldCount: len(s.fields), reorder: o.Reorder}
		streams = append(streams, sorted)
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

// prepare turns the entry into a request for each policy. It fails if either policy rejects the
// request as invalid, so that both policies see the same requests.
func (r *run) prepare(e *logfile.Entry) error {
	err := r.schema.fill(&r.request, e)
	for _, s := range r.policyRuns {
		s.call.Request = r.request
		if err == nil && len(r.policyRuns) > 1 {
			_, err = s.engine.Applying(s.call)
		}
	}
	return err
}

// decide decides one entry under each policy, and counts the results.
func (r *run) decide(ctx context.Context, log string, e *logfile.Entry) error {
	r.now.Store(e.Time)
	err := r.prepare(e)
	for i := 0; err == nil && i < len(r.policyRuns); i++ {
		err = r.policyRuns[i].engine.Decide(ctx, r.policyRuns[i].call)
	}
	if err != nil {
		r.policyRuns[0].tally.skip(Skip{File: log, Line: e.Line, Kind: Unreadable, Reason: err.Error()})
		return nil
	}
	next := &r.policyRuns[0].call.Decision
	old := &r.policyRuns[len(r.policyRuns)-1].call.Decision
	r.timeline.add(e.Time, next.Allowed, old.Allowed)
	if next.Allowed && !old.Allowed {
		r.comparison.add(r.Against, old, decision.Difference{NewlyAdmitted: 1})
	} else if !next.Allowed && old.Allowed {
		r.comparison.add(r.Policy, next, decision.Difference{NewlyDenied: 1})
	}
	for _, s := range r.policyRuns {
		if s.call.Decision.Degraded || s.counters.Uncounted() > 0 || s.counters.Evictions() != (store.Evictions{}) {
			maxKeys := cmp.Or(r.MaxKeys, memory.DefaultMaxKeys)
			return fmt.Errorf(
				"%s: at line %d too many counters are live for --max-keys %d; raise it",
				log,
				e.Line,
				maxKeys,
			)
		}
		s.tally.add(&s.call.Decision, e.Time)
		if err := s.finish(ctx, e.Values[r.schema.extrasStart+statusField].Text); err != nil {
			return err
		}
	}
	return nil
}

// finish finishes the last request's ticket at once, since a log does not tell how long the request
// ran.
func (s *policyRun) finish(ctx context.Context, statusText string) error {
	if s.call.Decision.Ticket == "" {
		return nil
	}
	status, _ := strconv.Atoi(statusText)
	_, err := s.engine.Finish(ctx, s.call.Decision.Ticket, decision.Usage{Status: decision.KnownStatus(status)})
	if errors.Is(err, decision.ErrTicketGone) {
		return nil
	}
	return err
}
