package telemetry

import (
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/gateway"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/engine"
)

// maxModels have series of their own, since a client names the model.
const maxModels = 100

func (s *scrape) gateway(status gateway.Status) {
	for _, r := range status.Routes {
		for source, n := range r.Answers {
			s.add(
				"gateway_answers_total",
				"The gateway's answers, but for denials, by their Weir-Source.",
				float64(n),
				"route",
				r.Name,
				"source",
				source,
			)
		}
		for cause, n := range r.Fallbacks {
			s.add(
				"fallbacks_total",
				"Answers given in place of the origin's, by their Weir-Cause.",
				float64(n),
				"route",
				r.Name,
				"cause",
				cause,
			)
		}
		if r.HasCache {
			s.add(
				"cache_hits_total",
				"Answers from the cache, fresh or stale.",
				float64(r.Answers["cache"]+r.Answers["stale"]),
				"route",
				r.Name,
			)
			s.add(
				"cache_misses_total",
				"Answers from the origin, on a route with a cache.",
				float64(r.Answers["origin"]),
				"route",
				r.Name,
			)
			s.add("cache_bytes", "What the cache holds in this node's memory.", float64(r.CachedBytes), "route", r.Name)
			s.add(
				"cache_owed_deletes",
				"Deletes that the shared cache has yet to hear of.",
				float64(r.OwedDeletes),
				"route",
				r.Name,
			)
		}
	}
	if status.SharedCache != "none" {
		s.add("cache_shared_up", "Whether the cache's Redis answers.", oneIf(status.SharedCache == "up"))
	}
	for _, u := range status.Upstreams {
		for _, state := range []breaker.State{breaker.Closed, breaker.Open, breaker.HalfOpen} {
			s.add(
				"breaker_state",
				"1 for the state that the upstream's breaker is in.",
				oneIf(u.Breaker == state.String()),
				"upstream",
				u.Name,
				"state",
				state.String(),
			)
		}
		s.add(
			"upstream_in_flight",
			"Calls that the adaptive limit counts as in progress.",
			float64(u.InFlight),
			"upstream",
			u.Name,
		)
		s.add(
			"upstream_concurrency_limit",
			"The adaptive limit, or 0 while there is none.",
			float64(u.Limit),
			"upstream",
			u.Name,
		)
	}
}

func (s *scrape) queues(all []gateway.QueueStatus) {
	for _, q := range all {
		s.add("queue_up", "Whether the queue's broker answers.", oneIf(q.Error == ""), "route", q.Route)
		if q.Error != "" {
			continue
		}
		s.add("queue_depth", "Jobs that wait or run, on all nodes.", float64(q.Depth), "route", q.Route)
		s.add("queue_max_depth", "The depth at which the queue refuses more.", float64(q.MaxDepth), "route", q.Route)
		s.add("queue_dead_jobs", "Jobs that were given up.", float64(q.Dead), "route", q.Route)
		s.add("queue_oldest_seconds", "How long the oldest job has waited.", seconds(q.OldestMS), "route", q.Route)
		s.add("queue_deliveries_per_second", "How fast the queue drains, on all nodes.", q.PerSecond, "route", q.Route)
		s.add("queue_paused", "Whether an operator has paused it.", oneIf(q.Pause != nil), "route", q.Route)
	}
}

type upstreams struct {
	calls   *prometheus.CounterVec
	latency *prometheus.HistogramVec
}

func (u *upstreams) register(r *prometheus.Registry) {
	u.calls = promauto.With(r).NewCounterVec(prometheus.CounterOpts{
		Name: "weir_upstream_requests_total",
		Help: "Calls meant for an upstream, by its status or by why it gave none.",
	}, []string{"upstream", "status"})
	u.latency = promauto.With(r).NewHistogramVec(prometheus.HistogramOpts{
		Name: "weir_upstream_duration_seconds", Help: "The time until an upstream's header came, or it timed out.",
		Buckets: []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 120},
	}, []string{"upstream"})
}

// CountCall is a gateway's OnCall.
func (u *upstreams) CountCall(upstream, status string, took time.Duration) {
	u.calls.WithLabelValues(asLabel(upstream), status).Inc()
	if took > 0 {
		u.latency.WithLabelValues(asLabel(upstream)).Observe(took.Seconds())
	}
}

type models struct {
	tokens, money, modelCalls *prometheus.CounterVec

	mu    sync.Mutex
	named map[string]bool
}

func (m *models) register(r *prometheus.Registry) {
	counter := func(name, help, label string) *prometheus.CounterVec {
		return promauto.With(
			r,
		).NewCounterVec(
			prometheus.CounterOpts{Name: name, Help: help},
			[]string{"route", "model", label},
		)
	}
	m.named = map[string]bool{}
	m.tokens = counter(
		"weir_llm_tokens_total",
		"Tokens that calls to models have used. No token is of two kinds.",
		"kind",
	)
	m.money = counter("weir_llm_cost_total", "What those calls have cost.", "unit")
	m.modelCalls = counter(
		"weir_llm_calls_total",
		"Calls to models, by whether their usage was reported or estimated.",
		"usage",
	)
}

// CountUsage is a gateway's OnUsage.
func (m *models) CountUsage(u fleet.Usage) {
	route := asLabel(u.Route)
	model := asLabel(engine.AsLabel(u.Model))
	m.mu.Lock()
	if len(m.named) < maxModels {
		m.named[model] = true
	} else if !m.named[model] {
		model = fleet.Others
	}
	m.mu.Unlock()
	for kind, n := range map[string]int64{"input": u.Input - u.Cached - u.CacheWrite, "cached_input": u.Cached, "cache_write": u.CacheWrite, "output": u.Output} {
		m.tokens.WithLabelValues(route, model, kind).Add(float64(max(n, 0)))
	}
	m.modelCalls.WithLabelValues(route, model, "reported").Add(float64(u.Calls - u.Estimated))
	m.modelCalls.WithLabelValues(route, model, "estimated").Add(float64(u.Estimated))
	if u.Unit != "" {
		m.money.WithLabelValues(
			route,
			model,
			asLabel(u.Unit),
		).Add(
			amount.Decimal{Digits: u.Money, Decimals: fleet.MoneyDecimals}.Float(),
		)
	}
}
