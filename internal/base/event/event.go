// Package event carries what a node has to say about itself, without ever
// making a decision wait.
package event

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

// Kind says what happened.
type Kind string

// The kinds.
const (
	PolicyLoaded         Kind = "policy_loaded"
	PolicyWarning        Kind = "policy_warning"
	PolicyRejected       Kind = "policy_rejected"
	StoreFailing         Kind = "store_failing"
	StoreRecovered       Kind = "store_recovered"
	StoreStillFailing    Kind = "store_still_failing"
	StoppedInOutage      Kind = "stopped_in_outage"
	StoreLostData        Kind = "store_lost_data"
	StoreWarning         Kind = "store_warning"
	CountersEvicted      Kind = "counters_evicted"
	Overloaded           Kind = "overloaded"
	OverloadEnded        Kind = "overload_ended"
	RegionFailing        Kind = "region_failing"
	RegionRecovered      Kind = "region_recovered"
	RowsLoaded           Kind = "rows_loaded"
	RowsRejected         Kind = "rows_rejected"
	EnvoyLoaded          Kind = "envoy_config_loaded"
	EnvoyRejected        Kind = "envoy_config_rejected"
	KeysUnavailable      Kind = "jwks_unavailable"
	UntrustedProxy       Kind = "untrusted_proxy"
	BodyNotSent          Kind = "body_not_sent"
	UnknownUnit          Kind = "unknown_unit"
	SnapshotFailed       Kind = "snapshot_failed"
	NodesFailing         Kind = "nodes_failing"
	NodesRecovered       Kind = "nodes_recovered"
	RolloutLoaded        Kind = "rollout_loaded"
	ControlFailing       Kind = "control_failing"
	ControlRecovered     Kind = "control_recovered"
	PolicyStale          Kind = "policy_stale"
	PolicyFresh          Kind = "policy_fresh"
	ExemptionUsed        Kind = "exemption_used"
	GatewayLoaded        Kind = "gateway_loaded"
	GatewayWarning       Kind = "gateway_warning"
	GatewayRejected      Kind = "gateway_rejected"
	BreakerOpened        Kind = "breaker_opened"
	BreakerClosed        Kind = "breaker_closed"
	RouteDegraded        Kind = "route_degraded"
	RouteRecovered       Kind = "route_recovered"
	CachePurged          Kind = "cache_purged"
	CacheFailing         Kind = "cache_failing"
	CacheRecovered       Kind = "cache_recovered"
	IDsLoaded            Kind = "ids_loaded"
	IDsRejected          Kind = "ids_rejected"
	QueueFailing         Kind = "queue_failing"
	QueueRecovered       Kind = "queue_recovered"
	QueueRefusing        Kind = "queue_refusing"
	QueueAccepting       Kind = "queue_accepting"
	QueueWarning         Kind = "queue_warning"
	QueuePaused          Kind = "queue_paused"
	QueueResumed         Kind = "queue_resumed"
	JobsDead             Kind = "jobs_dead"
	JobsRedriven         Kind = "jobs_redriven"
	JobsDiscarded        Kind = "jobs_discarded"
	KeyRefused           Kind = "provider_key_refused"
	KeyAccepted          Kind = "provider_key_accepted"
	UsageUnsettled       Kind = "usage_unsettled"
	DecisionLogFailing   Kind = "decision_log_failing"
	DecisionLogRecovered Kind = "decision_log_recovered"
	TracesFailing        Kind = "traces_failing"
	TracesRecovered      Kind = "traces_recovered"
	// SaveFailed is for anything but counters that could not be kept in the data dir.
	SaveFailed Kind = "save_failed"
	// SaveRecovered says that the failures of that kind and of SnapshotFailed have ended.
	SaveRecovered Kind = "save_recovered"
	// Dropped counts the events that found the sink full.
	Dropped Kind = "events_dropped"
)

// Keys of the detail that is an event's subject in the audit log.
const (
	RouteKey    = "route"
	UpstreamKey = "upstream"
)

// IsAudited reports whether the kind goes to the audit log, as well as the node's own.
func (k Kind) IsAudited() bool {
	switch k {
	case PolicyRejected,
		RowsRejected,
		StoreFailing,
		StoreRecovered,
		StoreLostData,
		StoppedInOutage,
		CountersEvicted,
		Overloaded,
		OverloadEnded,
		RegionFailing,
		RegionRecovered,
		PolicyStale,
		PolicyFresh,
		ExemptionUsed,
		Dropped,
		GatewayRejected,
		BreakerOpened,
		BreakerClosed,
		RouteDegraded,
		RouteRecovered,
		CachePurged,
		CacheFailing,
		CacheRecovered,
		QueueFailing,
		QueueRecovered,
		QueueRefusing,
		QueueAccepting,
		QueuePaused,
		QueueResumed,
		JobsDead,
		JobsRedriven,
		JobsDiscarded:
		return true
	}
	return false
}

// Event is one thing that happened.
type Event struct {
	Time    time.Time
	Kind    Kind
	Level   slog.Level
	Details []slog.Attr
}

const buffered = 1024

// Sink hands events to one handler, in order. A nil Sink discards them.
type Sink struct {
	events  chan Event
	dropped atomic.Int64
	stop    chan struct{}
	running sync.WaitGroup
}

// NewSink calls handle from a goroutine of its own, until Close.
func NewSink(handle func(Event)) *Sink {
	s := &Sink{events: make(chan Event, buffered), stop: make(chan struct{})}
	s.running.Go(func() {
		for {
			select {
			case e := <-s.events:
				handle(e)
			case <-s.stop:
				if len(s.events) == 0 {
					return
				}
			}
			if n := s.dropped.Swap(0); n > 0 {
				handle(Event{time.Now(), Dropped, slog.LevelWarn, []slog.Attr{slog.Int64("count", n)}})
			}
		}
	})
	return s
}

// Emit never blocks.
func (s *Sink) Emit(level slog.Level, kind Kind, details ...slog.Attr) {
	if s == nil {
		return
	}
	select {
	case s.events <- Event{time.Now(), kind, level, details}:
	default:
		s.dropped.Add(1)
	}
}

// Failure gives a function that emits each error as an event of that kind.
func (s *Sink) Failure(kind Kind) func(error) {
	return func(err error) { s.Emit(slog.LevelError, kind, slog.Any("error", err)) }
}

// Warning is Failure for a warning's text.
func (s *Sink) Warning(kind Kind) func(string) {
	return func(warning string) { s.Emit(slog.LevelWarn, kind, slog.String("warning", warning)) }
}

// Close waits until the events so far are handled. Call it once.
func (s *Sink) Close() {
	if s != nil {
		close(s.stop)
		s.running.Wait()
	}
}

// Log is a handler that writes events to a logger.
func Log(logger *slog.Logger) func(Event) {
	return func(e Event) { logger.LogAttrs(context.Background(), e.Level, string(e.Kind), e.Details...) }
}
