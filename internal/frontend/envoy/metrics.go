package envoy

import (
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// maxDescriptorSeries bounds what detailed_metric can make of callers' values.
	maxDescriptorSeries = 10_000
	maxLabelSize        = 256
	otherDescriptors    = "(other)"
)

// The counts of a descriptor.
const (
	allHits = iota
	withinLimit
	nearLimit
	overLimit
	shadowed
	countKinds
)

type counts [countKinds]prometheus.Counter

type metrics struct {
	registry                    *prometheus.Registry
	vectors                     [countKinds]*prometheus.CounterVec
	errors                      *prometheus.CounterVec
	globalShadow, unknownDomain prometheus.Counter

	mu           sync.RWMutex
	byDescriptor map[[2]string]*counts
}

func newMetrics() *metrics {
	m := &metrics{registry: prometheus.NewRegistry(), byDescriptor: map[[2]string]*counts{}}
	vector := func(name, help string, labels ...string) *prometheus.CounterVec {
		v := prometheus.NewCounterVec(prometheus.CounterOpts{Name: "weir_envoy_" + name + "_total", Help: help}, labels)
		m.registry.MustRegister(v)
		return v
	}
	for kind, about := range [countKinds][2]string{
		allHits:     {"hits", "Hits on a limit."},
		withinLimit: {"within_limit", "Hits that a limit admitted."},
		nearLimit:   {"near_limit", "Hits that fell between the near-limit ratio and the limit."},
		overLimit:   {"over_limit", "Hits beyond a limit."},
		shadowed:    {"shadow_mode", "Hits beyond a limit that passed because it is in shadow."},
	} {
		m.vectors[kind] = vector(about[0], about[1], "domain", "descriptor")
	}
	m.errors = vector("errors", "Requests answered with a gRPC error.", "code")
	m.globalShadow = vector(
		"global_shadow_mode",
		"Requests that passed only because of global shadow mode.",
	).WithLabelValues()
	m.unknownDomain = vector(
		"unknown_domain",
		"Requests that passed because their domain has no file.",
	).WithLabelValues()
	return m
}

// Metrics has the counts of hits and errors.
func (s *Service) Metrics() prometheus.Gatherer { return s.metrics.registry }

func (m *metrics) of(domain, descriptor string) *counts {
	if len(descriptor) > maxLabelSize {
		descriptor = strings.ToValidUTF8(descriptor[:maxLabelSize], "")
	}
	name := [2]string{domain, descriptor}
	m.mu.RLock()
	c := m.byDescriptor[name]
	if c == nil && len(m.byDescriptor) >= maxDescriptorSeries {
		name[1] = otherDescriptors
		c = m.byDescriptor[name]
	}
	m.mu.RUnlock()
	if c != nil {
		return c
	}
	c, name[1] = new(counts), strings.Clone(name[1])
	for kind, vector := range m.vectors {
		c[kind] = vector.WithLabelValues(name[0], name[1])
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.byDescriptor[name] = c
	return c
}

func (c *counts) count(kind int, hits int64) {
	if hits > 0 {
		c[kind].Add(float64(hits))
	}
}

// add splits a charge's hits by where in the window they fell.
func (c *counts) add(charge *store.Charge, shadow bool, nearRatio float32) {
	if charge.Mode == store.Refund {
		return
	}
	hits := charge.Cost
	limit := charge.Rule.Limit
	after := limit - charge.Outcome.Remaining + charge.Outcome.Excess
	over := min(hits, charge.Outcome.Excess)
	c.count(allHits, hits)
	c.count(nearLimit, min(after, limit)-max(after-hits, int64(float32(limit)*nearRatio)))
	c.count(overLimit, over)
	if over == 0 {
		c.count(withinLimit, hits)
	} else if shadow {
		c.count(shadowed, over)
	}
}

// addResult counts a request as one hit on a limit of the policy.
func (c *counts) addResult(l *engine.LimitResult, nearRatio float32) {
	c.count(allHits, 1)
	switch limit := l.Quota.Rule.Limit; {
	case l.Allowed:
		c.count(withinLimit, 1)
		if limit > 0 && limit-l.Remaining.Digits > int64(float32(limit)*nearRatio) {
			c.count(nearLimit, 1)
		}
	case l.Limit.Shadow:
		c.count(shadowed, 1)
		fallthrough
	default:
		c.count(overLimit, 1)
	}
}
