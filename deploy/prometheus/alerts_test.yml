rule_files: [alerts.yml]
evaluation_interval: 1m # Prometheus's default, as is the interval of the series
tests:
  - name: an outage from minute 60 to 70 pages, and the page ends soon after it
    interval: 1m
    input_series:
      - {series: 'weir_decision_duration_seconds_count{job="a"}', values: 0+3000x200}
      - {series: 'weir_denials_total{job="a",reason="overloaded"}', values: 0+0x200}
      - {series: 'weir_degraded_decisions_total{job="a",mode="open"}', values: 0+0x60 1000+1000x9 10000+0x30}
      - {series: 'weir_degraded_decisions_total{job="a",mode="closed"}', values: 0+0x60 10+10x9 100+0x30}
      - {series: 'weir_store_up{job="a"}', values: 1+0x60 0+0x9 1+0x30}
    alert_rule_test:
      - {eval_time: 59m, alertname: WeirErrorBudgetBurningFast}
      - eval_time: 69m
        alertname: WeirErrorBudgetBurningFast
        exp_alerts:
          - exp_labels: {job: a, severity: page}
            exp_annotations:
              summary: At this pace, a month's budget of inexact decisions is gone in two days.
              next: Look at the store and the nodes' load, with weir status.
      - {eval_time: 80m, alertname: WeirErrorBudgetBurningFast}
      - {eval_time: 59m, alertname: WeirFailingOpen}
      - eval_time: 69m
        alertname: WeirFailingOpen
        exp_alerts:
          - exp_labels: {job: a, severity: page}
            exp_annotations:
              summary: The store is failing, and requests pass with no limit.
              next: Bring the store back, and watch the backends' load meanwhile.
      - {eval_time: 80m, alertname: WeirFailingOpen}
      - {eval_time: 59m, alertname: WeirFailingClosed}
      - eval_time: 69m
        alertname: WeirFailingClosed
        exp_alerts:
          - exp_labels: {job: a, severity: page}
            exp_annotations:
              summary: The store is failing, and requests are refused for that alone.
              next: Bring the store back, or publish on_store_failure local for the limit.
      - {eval_time: 80m, alertname: WeirFailingClosed}
      - {eval_time: 59m, alertname: WeirStoreDown}
      - eval_time: 69m
        alertname: WeirStoreDown
        exp_alerts:
          - exp_labels: {job: a, severity: ticket}
            exp_annotations:
              summary: A node has had no store for five minutes.
              next: The console's page of nodes has the error.
      - {eval_time: 80m, alertname: WeirStoreDown}

  - name: a trickle of overload and many denials make tickets, and page no one
    interval: 1m
    input_series:
      - {series: 'weir_decision_duration_seconds_count{job="a"}', values: 0+3000x200}
      - {series: 'weir_denials_total{job="a",reason="overloaded"}', values: 0+30x200}
      - {series: 'weir_denials_total{job="a",reason="limit_exceeded"}', values: 0+0x30 1500+1500x170}
      - {series: 'weir_degraded_decisions_total{job="a",mode="local"}', values: 0+0x200}
    alert_rule_test:
      - {eval_time: 90m, alertname: WeirErrorBudgetBurningFast}
      - eval_time: 90m
        alertname: WeirErrorBudgetBurningSlowly
        exp_alerts:
          - exp_labels: {job: a, severity: ticket}
            exp_annotations:
              summary: At this pace, a month's budget of inexact decisions is gone in five days.
              next: Look at the store's latency, and at --store-timeout.
      - {eval_time: 29m, alertname: WeirDenialBudgetBurning}
      - eval_time: 90m
        alertname: WeirDenialBudgetBurning
        exp_alerts:
          - exp_labels: {job: a, severity: ticket}
            exp_annotations:
              summary: Far more requests are denied than expected.
              next: The console shows who is denied. If a new version is the cause, run weir policy rollback.
      - {eval_time: 90m, alertname: WeirFailingOpen}

  - name: Envoy's files fail open, and one node is cut off
    interval: 1m
    input_series:
      - {series: 'weir_envoy_errors_total{job="a",code="Unavailable"}', values: 0+5x30}
      - {series: 'weir_store_up{job="a"}', values: 0+0x30}
      - {series: 'weir_policy_stale{job="a",instance="one"}', values: 0+0x5 1+0x20}
      - {series: 'weir_policy_stale{job="a",instance="two"}', values: 0+0x30}
      - {series: 'weir_evictions_total{job="a",instance="one",kind="part_used"}', values: 0+0x7 500+0x20}
      - {series: 'weir_save_failing{job="a",instance="one"}', values: 0+0x5 1+0x20}
      - {series: 'weir_policy_refused{job="a",instance="two"}', values: 1+0x30}
    alert_rule_test:
      - eval_time: 10m
        alertname: WeirFailingOpen
        exp_alerts:
          - exp_labels: {job: a, severity: page}
            exp_annotations:
              summary: The store is failing, and requests pass with no limit.
              next: Bring the store back, and watch the backends' load meanwhile.
      - {eval_time: 5m, alertname: WeirEvicting}
      - eval_time: 10m
        alertname: WeirEvicting
        exp_alerts:
          - exp_labels: {instance: one, severity: ticket}
            exp_annotations:
              summary: one is evicting counters for room, and forgives what they had used.
              next: Look for a limit whose keys callers can make up. If the keys are real, give the store more room.
      - {eval_time: 5m, alertname: WeirCannotSave}
      - eval_time: 10m
        alertname: WeirCannotSave
        exp_alerts:
          - exp_labels: {job: a, instance: one, severity: ticket}
            exp_annotations:
              summary: one cannot write to its data dir, so a restart would lose what has changed.
              next: Make room on its disk, and do not restart it first. weir status has the cause.
      - {eval_time: 5m, alertname: WeirPolicyStale}
      - eval_time: 10m
        alertname: WeirPolicyStale
        exp_alerts:
          - exp_labels: {job: a, instance: one, severity: ticket}
            exp_annotations:
              summary: one has not heard from its control plane, and would miss a rollback.
              next: Check the control plane, and the node's token.
      - eval_time: 10m
        alertname: WeirPolicyRefused
        exp_alerts:
          - exp_labels: {job: a, instance: two, severity: ticket}
            exp_annotations:
              summary: two cannot run the version that it was sent.
              next: weir policy status says why.
