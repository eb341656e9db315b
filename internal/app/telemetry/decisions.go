package telemetry

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/weirhq/weir/internal/agent/stats"
	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/app/decisionlog"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	// maxPreregisteredLimits is how many of the enforced limits get their series, at zero, before
	// any request. Prometheus can then show a limit's first denial as an increase.
	maxPreregisteredLimits = 200
	// rankedKeys is how many of each limit's busiest keys get series.
	rankedKeys = 3
)

// decisions emits the counts of decisions and denials, the remaining quotas and the latency. It
// adds empty totals to t for the enforced limits that have seen no request.
func (s *scrape) decisions(t stats.Totals, plan *engine.Plan) {
	enforced := t.Versions[plan.Enforced.Number]
	if enforced == nil {
		enforced = map[string]stats.LimitTotals{}
	}
	all := plan.Enforced.AllLimits()
	for _, l := range all[:min(len(all), maxPreregisteredLimits)] {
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
	denials := s.metric("denials_total", "Denied requests.")
	for i, reason := range stats.Reasons {
		denials.add(float64(t.Denials[i]), "reason", string(reason))
	}
	remaining := s.metric(
		"quota_remaining",
		"The lowest remaining quota of any of the limit's keys in the last 15 to 30 seconds, in the limit's unit.",
	)
	remainingRatio := s.metric(
		"quota_remaining_ratio",
		"The lowest remaining share of the quota of any of the limit's keys in the last 15 to 30 seconds.",
	)
	for name, left := range t.Left {
		remaining.add(left.Amount, "limit", name)
		remainingRatio.add(left.Share, "limit", name)
	}
	s.latency(t)
}

// latency emits the histogram of the time that decisions took.
func (s *scrape) latency(t stats.Totals) {
	buckets := map[float64]uint64{}
	count := uint64(0)
	for i, n := range t.Latency.Counts {
		count += uint64(n)
		if i < len(stats.LatencyBounds) {
			buckets[stats.LatencyBounds[i].Seconds()] = count
		}
	}
	const help = "The latency of decisions. It includes the store's time, but not time spent waiting for a limit."
	description := prometheus.NewDesc("weir_decision_duration_seconds", help, nil, nil)
	s.out <- prometheus.MustNewConstHistogram(description, count, t.Latency.Sum.Seconds(), buckets)
}

// limit emits the counts of one limit in one policy version.
func (s *scrape) limit(name, version string, l stats.LimitTotals) {
	decisions := s.metric("decisions_total", "Requests, each counted once, under the limit that decided it.")
	verdicts := s.metric("limit_verdicts_total", "Requests that the limit applied to, by whether they were within it.")
	over := "shadow_over"
	if !l.Shadow {
		over = "over"
		decisions.add(float64(l.Allowed), "limit", name, "result", "allowed", "version", version)
		decisions.add(float64(l.Denied), "limit", name, "result", "denied", "version", version)
	}
	// Verdicts count the requests that a limit found within or over its quota. A placeholder name,
	// such as (none), has decisions but no verdicts, and gets no verdict series.
	if l.Within+l.Over > 0 || l.Allowed+l.Denied == 0 {
		verdicts.add(float64(l.Within), "limit", name, "verdict", "within", "version", version)
		verdicts.add(float64(l.Over), "limit", name, "verdict", over, "version", version)
	}
}

// store emits the health and load of the store, the state of other regions, and the count of costs
// in unknown units.
func (s *scrape) store(status decision.Status, t stats.Totals) {
	s.metric("store_up", "Whether the store responds.").add(oneIf(status.StoreError == ""))
	s.metric("store_errors_total", "Calls to the store that failed, or were skipped because it was known to be down.").
		add(float64(status.StoreErrors))
	s.metric("store_operations_total", "Counters that decisions read or charged in the store.").
		add(float64(t.StoreOperations))
	s.metric("degraded_seconds_total", "Time during which the store was failing.").add(seconds(status.Degraded))
	degraded := s.metric("degraded_decisions_total", "Decisions made by a failure mode instead of the store.")
	for mode, n := range t.Degraded {
		degraded.add(float64(n), "mode", policy.FailureMode(mode).String())
	}
	s.metric("nodes", "The number of nodes that share the store, as far as this node knows.").add(float64(status.Nodes))
	unknownCosts := s.metric(
		"unknown_unit_costs_total",
		"Costs that callers sent in a unit that the policy did not know.",
	)
	for _, unknown := range status.UnknownUnits {
		unknownCosts.add(float64(unknown.Costs), "unit", unknown.Unit)
	}
	peerUp := s.metric("region_peer_up", "Whether another region responds.")
	for peer, failure := range status.Peers {
		peerUp.add(oneIf(failure == ""), "peer", peer)
	}
}

// evictions emits the counts of what was evicted from memory, by kind.
func (s *scrape) evictions(status decision.Status) {
	e := status.Evictions
	evictions := s.metric("evictions_total", "Counters and tickets evicted because there were too many keys.")
	evictions.add(float64(e.Dropped-e.Spent), "kind", "part_used")
	evictions.add(float64(e.Spent), "kind", "spent")
	evictions.add(float64(e.Condensed), "kind", "condensed")
	evictions.add(float64(e.Tickets), "kind", "ticket")
	evictions.add(float64(e.Copies), "kind", "copy")
}

// hotKeys emits the series of the busiest keys of every limit.
func (s *scrape) hotKeys(all []decision.HotKey) {
	byLimit := map[string][]decision.HotKey{}
	for _, key := range all {
		byLimit[key.Limit] = append(byLimit[key.Limit], key)
	}
	for limit, keys := range byLimit {
		s.hotKeysOf(limit, keys)
	}
}

// hotKeysOf emits the series of one limit's keys, which come busiest first. A key is labeled by its
// rank. Labeling it by name would add series without end, and tell anyone who can scrape who the
// callers are.
func (s *scrape) hotKeysOf(limit string, keys []decision.HotKey) {
	requests := s.metric("hot_key_requests_per_second", "The traffic of the limit's busiest keys.")
	denials := s.metric("hot_key_denials_per_second", "The denials of the limit's busiest keys.")
	var most decision.HotKey
	for i, key := range keys {
		if i < rankedKeys {
			rank := strconv.Itoa(i + 1)
			requests.add(key.PerSecond, "limit", limit, "rank", rank)
			denials.add(key.DeniedPerSecond, "limit", limit, "rank", rank)
		}
		most.Leased = max(most.Leased, key.Leased)
		most.MaxError = max(most.MaxError, key.MaxError)
		most.GlobalError = max(most.GlobalError, key.GlobalError)
		most.GlobalLimit = max(most.GlobalLimit, key.GlobalLimit)
	}
	if most.MaxError > 0 {
		s.metric("lease_held", "This node's largest lease among the limit's busiest keys, in the limit's unit.").
			add(most.Leased, "limit", limit)
		s.metric("lease_max_error", "The most that all nodes together may lease of one key, in the limit's unit.").
			add(most.MaxError, "limit", limit)
	}
	if most.GlobalLimit > 0 {
		const help = "The most that other regions may have used of one of the limit's busiest keys " +
			"without this region knowing yet, in the limit's unit."
		s.metric("region_error", help).add(most.GlobalError, "limit", limit)
	}
}

// policy emits the versions that the node runs, and how recently it heard from its control plane.
func (s *scrape) policy(status fleet.Status) {
	s.metric("policy_version", "The policy version that the node enforces.").add(float64(status.Version))
	s.metric("policy_candidate_version", "The policy version that is being rolled out, or 0.").
		add(float64(status.Candidate))
	age := s.metric("policy_age_seconds", "The time since the node last heard from its control plane.")
	age.add(seconds(status.Age))
	s.metric("policy_stale", "Whether the control plane has been unreachable for longer than --stale-after.").
		add(oneIf(status.Stale))
	s.metric("policy_refused", "Whether the node cannot run the version that it was sent.").
		add(oneIf(status.Refusal != ""))
}

// decisionLog emits the counts of lines that the decision log wrote and dropped.
func (s *scrape) decisionLog(log *decisionlog.Log) {
	written, dropped := log.Counts()
	s.metric("decision_log_lines_total", "Lines written to the decision log.").add(float64(written))
	drops := s.metric("decision_log_dropped_total", "Decisions that should have been logged but were dropped.")
	for cause, n := range dropped {
		drops.add(float64(n), "cause", decisionlog.Cause(cause).String())
	}
}
