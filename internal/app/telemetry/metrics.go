// Package telemetry shows a node's work as Prometheus metrics and OpenTelemetry traces.
package telemetry

import (
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/weirhq/weir/internal/agent/stats"
	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/app/decisionlog"
	"github.com/weirhq/weir/internal/base/buildinfo"
	"github.com/weirhq/weir/internal/gateway"
	"github.com/weirhq/weir/internal/limit/engine"
)

// Sources are what metrics are read from at each scrape. Only Engine and Activity are required.
type Sources struct {
	Engine   *engine.Engine
	Activity *stats.Recorder
	Log      *decisionlog.Log
	Policy   func() fleet.Status
	// SaveError is empty while the node can write to its data dir.
	SaveError func() string
	// Marked counts the denials that were marked as wrong.
	Marked  func() int64
	Gateway func() gateway.Status
	Queues  func() []gateway.QueueStatus
}

// Metrics has no label that a caller chooses, but for the name of a model or of an unknown unit, of which it takes only so many.
type Metrics struct {
	*prometheus.Registry
	upstreams
	models
}

// NewMetrics has those that are counted as they happen. Collect adds the rest.
func NewMetrics() *Metrics {
	m := &Metrics{Registry: prometheus.NewRegistry()}
	m.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	m.upstreams.register(m.Registry)
	m.models.register(m.Registry)
	return m
}

// Collect is called once.
func (m *Metrics) Collect(from Sources) { m.MustRegister(collector{from}) }

type collector struct{ Sources }

// Describe has nothing to say, since which metrics there are depends on the policy and the gateway's file.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	s := &scrape{out: out, descriptions: map[string]*prometheus.Desc{}}
	totals := c.Activity.Totals()
	s.add("build_info", "Always 1.", 1, "release", buildinfo.Name())
	s.decisions(totals, c.Engine.Plan())
	s.store(c.Engine.Status(), totals)
	if c.Policy != nil {
		s.policy(c.Policy())
		s.add("denials_unexplained_total", "Denials that weir explain has no record of.", float64(totals.Unexplained))
	}
	if c.SaveError != nil {
		s.add("save_failing", "Whether the node cannot write to its data dir.", oneIf(c.SaveError() != ""))
	}
	if c.Marked != nil {
		s.add(
			"false_denials_total",
			"Denials that were marked as wrong through this control plane.",
			float64(c.Marked()),
		)
	}
	if c.Log != nil {
		written, dropped := c.Log.Counts()
		s.add("decision_log_lines_total", "Lines written to the decision log.", float64(written))
		for cause, n := range dropped {
			s.add(
				"decision_log_dropped_total",
				"Decisions that belonged in the decision log and were lost.",
				float64(n),
				"cause",
				decisionlog.Cause(cause).String(),
			)
		}
	}
	if c.Gateway != nil {
		s.gateway(c.Gateway())
		s.queues(c.Queues())
	}
}

type scrape struct {
	out          chan<- prometheus.Metric
	descriptions map[string]*prometheus.Desc
}

// add takes labels as names and values in turn. A name that ends in _total is a counter's.
func (s *scrape) add(name, help string, value float64, labels ...string) {
	var names, values []string
	for pair := range slices.Chunk(labels, 2) {
		names, values = append(names, pair[0]), append(values, asLabel(pair[1]))
	}
	if s.descriptions[name] == nil {
		s.descriptions[name] = prometheus.NewDesc("weir_"+name, help, names, nil)
	}
	kind := prometheus.GaugeValue
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	s.out <- prometheus.MustNewConstMetric(s.descriptions[name], kind, value, values...)
}

func asLabel(text string) string { return strings.ToValidUTF8(text, "\ufffd") }

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}

func seconds(milliseconds int64) float64 { return float64(milliseconds) / 1000 }
