package server

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/weirhq/weir/internal/agent/stats"
	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/app/decisionlog"
	"github.com/weirhq/weir/internal/app/telemetry"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/gateway"
	"github.com/weirhq/weir/internal/limit/engine"
)

// Telemetry is what a node records beyond its metrics. An empty path or endpoint turns that part off.
type Telemetry struct {
	Log    decisionlog.Options
	Traces telemetry.TraceOptions
}

// observer hands each decision to all that record it.
type observer struct {
	*stats.Recorder
	metrics *telemetry.Metrics
	// log, traces and debug may be nil.
	log    *decisionlog.Log
	traces *telemetry.Traces
	debug  *slog.Logger
}

// startObserving comes after joinControl. Call end after the engine has closed, even after an error.
func (n *node) startObserving() (end func() error, err error) {
	o := &n.observer
	name := n.nodeName()
	region := n.Fleet.Region.Name
	o.metrics = telemetry.NewMetrics()
	if n.follower != nil {
		o.Recorder = n.follower.Activity
	} else {
		o.Recorder = stats.New(stats.Options{})
	}
	if n.Logger.Enabled(context.Background(), slog.LevelDebug) {
		o.debug = n.Logger
	}
	if options := n.Telemetry.Log; options.Path != "" {
		options.Node = name
		options.Region = region
		options.Events = n.events
		o.log, err = decisionlog.Open(options)
		if err != nil {
			return o.close, fmt.Errorf("--decision-log: %w", err)
		}
	}
	if options := n.Telemetry.Traces; options.Endpoint != "" {
		options.Node = name
		options.Region = region
		options.Events = n.events
		o.traces, err = telemetry.NewTraces(options)
		if err != nil {
			return o.close, fmt.Errorf("--otlp-endpoint: %w", err)
		}
	}
	return o.close, nil
}

func (o *observer) close() error {
	o.Close()
	if o.traces != nil {
		o.traces.Close()
	}
	if o.log != nil {
		return o.log.Close()
	}
	return nil
}

func (o *observer) Decided(ctx context.Context, c *engine.Call) {
	o.Recorder.Decided(ctx, c)
	if o.log != nil {
		o.log.Decided(c)
	}
	if o.traces != nil {
		o.traces.Decided(ctx, c)
	}
	if o.debug == nil {
		return
	}
	var refusedBy []string
	for _, l := range c.Decision.Limits {
		if !l.Allowed {
			refusedBy = append(refusedBy, l.Limit.Name)
		}
	}
	o.debug.Debug("decided", "id", c.Decision.ID.String(), "reason", c.Decision.Reason, "over", refusedBy)
}

func (o *observer) Finished(labels engine.Labels, usage engine.Usage) {
	o.Recorder.Finished(labels, usage)
	if o.debug != nil {
		o.debug.Debug("finished", "status", usage.Status, "latency", usage.Latency, "outcome", usage.Outcome)
	}
}

func (o *observer) decidedByFiles(
	ctx context.Context,
	name string,
	allowed bool,
	operations int64,
	took time.Duration,
) {
	o.DecidedByFiles(name, allowed, operations, took)
	if o.traces != nil {
		o.traces.DecidedByFiles(ctx, name, allowed, took)
	}
}

func (n *node) gatewayWatchers() gateway.Watchers {
	o := &n.observer
	w := gateway.Watchers{Activity: o.Recorder, OnCall: o.metrics.CountCall, OnUsage: func(u fleet.Usage) {
		o.metrics.CountUsage(u)
		if n.follower != nil {
			n.follower.AddUsage(u)
		}
	}}
	if o.traces != nil {
		w.Trace = o.traces.Upstream
	}
	return w
}

// queueStatusTime bounds what a broker that hangs adds to a scrape.
const queueStatusTime = 2 * time.Second

func (n *node) askQueues(ctx context.Context) []gateway.QueueStatus {
	ctx, cancel := context.WithTimeout(ctx, queueStatusTime)
	defer cancel()
	return n.gateway.QueueStatuses(ctx)
}

// watchQueues keeps their status at hand, so that no report waits for a broker.
func (n *node) watchQueues(ctx context.Context) {
	for {
		n.queueStatus.Store(new(n.askQueues(ctx)))
		if sleep.For(ctx, fleet.ReportEvery) != nil {
			return
		}
	}
}

func (n *node) describe(d *fleet.Detail) {
	if n.routes.Load() == nil {
		return
	}
	d.Gateway, _ = json.Marshal(n.gateway.Status()) // these types always encode
	if queues := n.queueStatus.Load(); queues != nil {
		d.Queues, _ = json.Marshal(*queues)
	}
}

func (n *node) metricsHandler() http.Handler {
	o := &n.observer
	from := telemetry.Sources{Engine: n.policy.Engine, Activity: o.Recorder, Log: o.log, SaveError: n.saves.Problem}
	if n.follower != nil {
		from.Policy = n.follower.Status
	}
	if n.plane != nil {
		from.Marked = n.plane.Marked
	}
	if n.gateway != nil {
		from.Gateway, from.Queues = n.gateway.Status, func() []gateway.QueueStatus { return n.askQueues(context.Background()) }
	}
	o.metrics.Collect(from)
	return promhttp.HandlerFor(
		prometheus.Gatherers{o.metrics, n.envoy.Metrics()},
		promhttp.HandlerOpts{MaxRequestsInFlight: 4, ErrorHandling: promhttp.ContinueOnError},
	)
}
