# Alerts for Weir's /metrics. Each goes by job, so that one file serves several fleets.
# Check a change with: promtool test rules alerts_test.yml
groups:
  # The objective is that 99.9% of decisions are exact: neither a failure mode's, nor refused for overload.
  - name: weir-burn-rate
    rules:
      - record: job:weir_inexact_decisions:rate3m
        expr: sum by (job) (rate(weir_degraded_decisions_total[3m])) + sum by (job) (rate(weir_denials_total{reason="overloaded"}[3m]))
      - record: job:weir_decisions:rate3m
        expr: sum by (job) (rate(weir_decision_duration_seconds_count[3m]))
      - record: job:weir_denials:rate3m
        expr: sum by (job) (rate(weir_denials_total[3m]))

      - alert: WeirErrorBudgetBurningFast
        expr: |
          sum_over_time(job:weir_inexact_decisions:rate3m[1h]) / sum_over_time(job:weir_decisions:rate3m[1h]) > 14.4 * 0.001
          and
          sum_over_time(job:weir_inexact_decisions:rate3m[5m]) / sum_over_time(job:weir_decisions:rate3m[5m]) > 14.4 * 0.001
        for: 2m
        labels: {severity: page}
        annotations:
          summary: At this pace, a month's budget of inexact decisions is gone in two days.
          next: Look at the store and the nodes' load, with weir status.

      - alert: WeirErrorBudgetBurningSlowly
        expr: |
          sum_over_time(job:weir_inexact_decisions:rate3m[6h]) / sum_over_time(job:weir_decisions:rate3m[6h]) > 6 * 0.001
          and
          sum_over_time(job:weir_inexact_decisions:rate3m[30m]) / sum_over_time(job:weir_decisions:rate3m[30m]) > 6 * 0.001
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: At this pace, a month's budget of inexact decisions is gone in five days.
          next: Look at the store's latency, and at --store-timeout.

      # This takes 1% of requests as the share that you expect to deny. Set your own.
      - alert: WeirDenialBudgetBurning
        expr: |
          sum_over_time(job:weir_denials:rate3m[1h]) / sum_over_time(job:weir_decisions:rate3m[1h]) > 14.4 * 0.01
          and
          sum_over_time(job:weir_denials:rate3m[5m]) / sum_over_time(job:weir_decisions:rate3m[5m]) > 14.4 * 0.01
        for: 2m
        labels: {severity: ticket}
        annotations:
          summary: Far more requests are denied than expected.
          next: The console shows who is denied. If a new version is the cause, run weir policy rollback.

  # A moment's failure pages no one. One that comes and goes burns the budget above.
  - name: weir-store
    rules:
      # Envoy admits a request whose check fails, unless it is told otherwise.
      - alert: WeirFailingOpen
        expr: |
          (
            sum by (job) (rate(weir_degraded_decisions_total{mode="open"}[3m])) > 0
            or
            sum by (job) (rate(weir_envoy_errors_total{code="Unavailable"}[3m])) > 0
          )
          and min by (job) (weir_store_up) == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: The store is failing, and requests pass with no limit.
          next: Bring the store back, and watch the backends' load meanwhile.

      - alert: WeirFailingClosed
        expr: sum by (job) (rate(weir_degraded_decisions_total{mode="closed"}[3m])) > 0 and min by (job) (weir_store_up) == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: The store is failing, and requests are refused for that alone.
          next: Bring the store back, or publish on_store_failure local for the limit.

      - alert: WeirStoreDown
        expr: min by (job) (weir_store_up) == 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: A node has had no store for five minutes.
          next: The console's page of nodes has the error.

  - name: weir-policy
    rules:
      - alert: WeirPolicyStale
        expr: weir_policy_stale == 1
        for: 1m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} has not heard from its control plane, and would miss a rollback."
          next: Check the control plane, and the node's token.

      - alert: WeirEvicting
        expr: sum by (instance) (increase(weir_evictions_total[10m])) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} is evicting counters for room, and forgives what they had used."
          next: Look for a limit whose keys callers can make up. If the keys are real, give the store more room.

      - alert: WeirCannotSave
        expr: weir_save_failing == 1
        for: 1m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} cannot write to its data dir, so a restart would lose what has changed."
          next: Make room on its disk, and do not restart it first. weir status has the cause.

      - alert: WeirPolicyRefused
        expr: weir_policy_refused == 1
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} cannot run the version that it was sent."
          next: weir policy status says why.
