package telemetry

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/weirhq/weir/internal/agent/stats"
	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	// So many of the enforced limits have their series from the start, so that a first denial shows as an increase.
	announcedLimits = 200
	rankedKeys      = 3
)

func (s *scrape) decisions(t stats.Totals, plan *engine.Plan) {
	enforced := t.Versions[plan.Enforced.Number]
	if enforced == nil {
		enforced = map[string]stats.LimitTotals{}
	}
	all := plan.Enforced.AllLimits()
	for _, l := range all[:min(len(all), announcedLimits)] {
		if _, known := enforced[l.Name]; !known {
			enforced[l.Name] = stats.LimitTotals{Shadow: l.Shadow}
		}
	}
	t.Versions[plan.Enforced.Number] = enforced
	for number, limits := range t.Versions {
		for name, l := range limits {
			s.limit(name, strconv.FormatInt(number, 10), l)
		}
	}
	for i, reason := range stats.Reasons {
		s.add("denials_total", "Denied requests.", float64(t.Denials[i]), "reason", string(reason))
	}
	for name, left := range t.Left {
		s.add(
			"quota_remaining",
			"The least that any of the limit's keys had left of late, in its unit.",
			left.Amount,
			"limit",
			name,
		)
		s.add(
			"quota_remaining_ratio",
			"The least share of its quota that any of the limit's keys had left of late.",
			left.Share,
			"limit",
			name,
		)
	}
	buckets := map[float64]uint64{}
	count := uint64(0)
	for i, n := range t.Latency.Counts {
		count += uint64(n)
		if i < len(stats.LatencyBounds) {
			buckets[stats.LatencyBounds[i].Seconds()] = count
		}
	}
	s.out <- prometheus.MustNewConstHistogram(
		prometheus.NewDesc("weir_decision_duration_seconds", "The time to decide, the store included, and any wait for a turn not.", nil, nil), count, t.Latency.Sum.Seconds(), buckets)
}

func (s *scrape) limit(name, version string, l stats.LimitTotals) {
	const decisions, verdicts = "Requests, each counted once, under the limit that decided it.", "A limit's own verdicts on the requests that it applied to."
	over := "shadow_over"
	if !l.Shadow {
		over = "over"
		s.add("decisions_total", decisions, float64(l.Allowed), "limit", name, "result", "allowed", "version", version)
		s.add("decisions_total", decisions, float64(l.Denied), "limit", name, "result", "denied", "version", version)
	}
	// A name that stands for no limit has decisions and no verdicts.
	if l.Within+l.Over > 0 || l.Allowed+l.Denied == 0 {
		s.add(
			"limit_verdicts_total",
			verdicts,
			float64(l.Within),
			"limit",
			name,
			"verdict",
			"within",
			"version",
			version,
		)
		s.add("limit_verdicts_total", verdicts, float64(l.Over), "limit", name, "verdict", over, "version", version)
	}
}

func (s *scrape) store(status engine.Status, t stats.Totals) {
	s.add("store_up", "Whether the store answers.", oneIf(status.StoreError == ""))
	s.add(
		"store_errors_total",
		"Calls that the store failed, or was known to be down for.",
		float64(status.StoreErrors),
	)
	s.add("store_operations_total", "Counters that decisions asked the store about.", float64(t.StoreOperations))
	s.add("degraded_seconds_total", "Time during which the store was failing.", seconds(status.Degraded))
	for mode, n := range t.Degraded {
		s.add(
			"degraded_decisions_total",
			"Decisions that a failure mode made.",
			float64(n),
			"mode",
			policy.FailureMode(mode).String(),
		)
	}
	s.add("nodes", "How many nodes this one takes to share its store.", float64(status.Nodes))
	for _, unknown := range status.UnknownUnits {
		s.add(
			"unknown_unit_costs_total",
			"Costs that callers sent in a unit that the policy did not know.",
			float64(unknown.Costs),
			"unit",
			unknown.Unit,
		)
	}
	const evicted, gone = "Counters and tickets that gave way to a flood of keys.", "evictions_total"
	s.add(gone, evicted, float64(status.Evictions.Dropped-status.Evictions.Spent), "kind", "part_used")
	s.add(gone, evicted, float64(status.Evictions.Spent), "kind", "spent")
	s.add(gone, evicted, float64(status.Evictions.Condensed), "kind", "condensed")
	s.add(gone, evicted, float64(status.Evictions.Tickets), "kind", "ticket")
	s.add(gone, evicted, float64(status.Evictions.Copies), "kind", "copy")
	for peer, failure := range status.Peers {
		s.add("region_peer_up", "Whether another region answers.", oneIf(failure == ""), "peer", peer)
	}
	byLimit := map[string][]engine.HotKey{}
	for _, key := range status.Keys {
		byLimit[key.Limit] = append(byLimit[key.Limit], key)
	}
	for limit, keys := range byLimit {
		s.hotKeys(limit, keys)
	}
}

// hotKeys go by rank. By name they would add series without end, and tell anyone who can scrape who the callers are.
func (s *scrape) hotKeys(limit string, keys []engine.HotKey) {
	var most engine.HotKey
	for i, key := range keys {
		if rank := strconv.Itoa(i + 1); i < rankedKeys {
			s.add(
				"hot_key_requests_per_second",
				"The traffic of the limit's heaviest keys.",
				key.PerSecond,
				"limit",
				limit,
				"rank",
				rank,
			)
			s.add(
				"hot_key_denials_per_second",
				"The denials of the limit's heaviest keys.",
				key.DeniedPerSecond,
				"limit",
				limit,
				"rank",
				rank,
			)
		}
		most.Leased = max(most.Leased, key.Leased)
		most.MaxError = max(most.MaxError, key.MaxError)
		most.GlobalError = max(most.GlobalError, key.GlobalError)
		most.GlobalLimit = max(most.GlobalLimit, key.GlobalLimit)
	}
	if most.MaxError > 0 {
		s.add(
			"lease_held",
			"The most that this node holds of one of the limit's heaviest keys, in its unit.",
			most.Leased,
			"limit",
			limit,
		)
		s.add(
			"lease_max_error",
			"The most that all nodes together may hold of one key, in the limit's unit.",
			most.MaxError,
			"limit",
			limit,
		)
	}
	if most.GlobalLimit > 0 {
		s.add(
			"region_error",
			"How much more the other regions may have used of one of the limit's heaviest keys than this one knows, in its unit.",
			most.GlobalError,
			"limit",
			limit,
		)
	}
}

func (s *scrape) policy(status fleet.Status) {
	s.add("policy_version", "The version that the node enforces.", float64(status.Version))
	s.add("policy_candidate_version", "The version that is being rolled out, or 0.", float64(status.Candidate))
	s.add("policy_age_seconds", "How long ago the node heard from its control plane.", seconds(status.Age))
	s.add("policy_stale", "Whether that is longer than --stale-after.", oneIf(status.Stale))
	s.add("policy_refused", "Whether the node cannot run the version that it was sent.", oneIf(status.Refusal != ""))
}
