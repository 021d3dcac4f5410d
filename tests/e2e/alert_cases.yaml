# For `promtool test rules`. Each case has series that must raise the alert beside series that must not.
rule_files: [rules.yaml]
tests:
  - name: UpswellNoLeader
    interval: 1m
    input_series:
      - {series: 'upswell_leader{job="upswell/upswell", pod="a"}', values: 1x4 0x9}
      - {series: 'upswell_leader{job="upswell/upswell", pod="b"}', values: 0x14}
    promql_expr_test:
      - {eval_time: 5m, expr: 'ALERTS{alertname="UpswellNoLeader", alertstate="firing"}', exp_samples: []}
      - eval_time: 8m
        expr: count by () (ALERTS{alertname="UpswellNoLeader", alertstate="firing"})
        exp_samples: [{labels: '{}', value: 1}]
  - name: UpswellShardsUnowned
    interval: 1m
    input_series:
      - {series: 'upswell_shards{job="upswell/upswell", pod="a"}', values: 64x14}
      - {series: 'upswell_owned_shards{job="upswell/upswell", pod="a"}', values: 32x14}
      - {series: 'upswell_owned_shards{job="upswell/upswell", pod="b"}', values: 32x4 0x9}
    promql_expr_test:
      - {eval_time: 5m, expr: 'ALERTS{alertname="UpswellShardsUnowned", alertstate="firing"}', exp_samples: []}
      - eval_time: 8m
        expr: count by () (ALERTS{alertname="UpswellShardsUnowned", alertstate="firing"})
        exp_samples: [{labels: '{}', value: 1}]
  - name: UpswellShardsRefused
    interval: 1m
    input_series:
      - {series: 'upswell_shards_refused{job="upswell/upswell", pod="a"}', values: 1x2 0x12}
      - {series: 'upswell_shards_refused{job="upswell/upswell", pod="b"}', values: 1x14}
    promql_expr_test:
      - eval_time: 12m
        expr: count by (pod) (ALERTS{alertname="UpswellShardsRefused", alertstate="firing"})
        exp_samples: [{labels: '{pod="b"}', value: 1}]
  - name: UpswellNeedsReplica
    interval: 1m
    input_series:
      - {series: 'process_cpu_seconds_total{job="upswell/upswell", pod="a"}', values: 0+30x25}
      - {series: 'process_cpu_seconds_total{job="upswell/upswell", pod="b"}', values: 0+50x25}
    promql_expr_test:
      - eval_time: 22m
        expr: count by (pod) (ALERTS{alertname="UpswellNeedsReplica", alertstate="firing"})
        exp_samples: [{labels: '{pod="b"}', value: 1}]
  - name: UpswellWatchStale
    interval: 1m
    input_series:
      - {series: 'upswell_watch_age_seconds{job="upswell/upswell", resource="pods"}', values: 0+60x15}
      - {series: 'upswell_watch_age_seconds{job="upswell/upswell", resource="nodes"}', values: 15x15}
    promql_expr_test:
      - eval_time: 10m
        expr: count by (resource) (ALERTS{alertname="UpswellWatchStale", alertstate="firing"})
        exp_samples: [{labels: '{resource="pods"}', value: 1}]
  - name: UpswellApiErrors
    interval: 1m
    input_series:
      - {series: 'upswell_api_errors_total{job="upswell/upswell", code="403"}', values: 0+60x15}
      - {series: 'upswell_api_errors_total{job="upswell/upswell", code="404"}', values: 0+60x15}
      - {series: 'upswell_api_errors_total{job="upswell/upswell", code="409"}', values: 0+60x15}
    promql_expr_test:
      - eval_time: 15m
        expr: count by (code) (ALERTS{alertname="UpswellApiErrors", alertstate="firing"})
        exp_samples: [{labels: '{code="403"}', value: 1}]
  - name: UpswellDecisionErrors
    interval: 1m
    input_series:
      - {series: 'upswell_decision_errors_total{job="upswell/upswell"}', values: 0 1x14 2+1x15}
    promql_expr_test:
      - {eval_time: 14m, expr: 'ALERTS{alertname="UpswellDecisionErrors", alertstate="firing"}', exp_samples: []}
      - eval_time: 30m
        expr: count by () (ALERTS{alertname="UpswellDecisionErrors", alertstate="firing"})
        exp_samples: [{labels: '{}', value: 1}]
  - name: UpswellDecisionsLate
    interval: 1m
    input_series:
      - {series: 'upswell_decision_delay_seconds_bucket{job="upswell/upswell", le="1.0"}', values: 0+100x15 1500+50x15}
      - {series: 'upswell_decision_delay_seconds_bucket{job="upswell/upswell", le="2.5"}', values: 0+100x31}
      - {series: 'upswell_decision_delay_seconds_bucket{job="upswell/upswell", le="+Inf"}', values: 0+100x31}
    promql_expr_test:
      - {eval_time: 14m, expr: 'ALERTS{alertname="UpswellDecisionsLate", alertstate="firing"}', exp_samples: []}
      - eval_time: 30m
        expr: count by () (ALERTS{alertname="UpswellDecisionsLate", alertstate="firing"})
        exp_samples: [{labels: '{}', value: 1}]
  - name: UpswellAutoscalerNotReady
    interval: 1m
    input_series:
      - {series: 'upswell_autoscaler_ready{job="upswell/upswell", namespace="a", name="broken"}', values: 0x15}
      - {series: 'upswell_autoscaler_ready{job="upswell/upswell", namespace="a", name="fine"}', values: 1x15}
    promql_expr_test:
      - eval_time: 12m
        expr: count by (name) (ALERTS{alertname="UpswellAutoscalerNotReady", alertstate="firing"})
        exp_samples: [{labels: '{name="broken"}', value: 1}]
  - name: UpswellMetricUnavailable
    interval: 1m
    input_series:
      - {series: 'upswell_metric_available{job="upswell/upswell", namespace="a", name="blind"}', values: 0x9}
      - {series: 'upswell_metric_available{job="upswell/upswell", namespace="a", name="empty"}', values: 0x9}
      - {series: 'upswell_metric_available{job="upswell/upswell", namespace="a", name="fine"}', values: 1x9}
      - {series: 'upswell_ready_pods{job="upswell/upswell", namespace="a", name="blind"}', values: 2x9}
      - {series: 'upswell_ready_pods{job="upswell/upswell", namespace="a", name="empty"}', values: 0x9}
      - {series: 'upswell_ready_pods{job="upswell/upswell", namespace="a", name="fine"}', values: 2x9}
    promql_expr_test:
      - eval_time: 6m
        expr: count by (name) (ALERTS{alertname="UpswellMetricUnavailable", alertstate="firing"})
        exp_samples: [{labels: '{name="blind"}', value: 1}]
  - name: UpswellAtMaximum
    interval: 1m
    input_series:
      - {series: 'upswell_min_pods{job="upswell/upswell", namespace="a", name="full"}', values: 1x20}
      - {series: 'upswell_desired_pods{job="upswell/upswell", namespace="a", name="full"}', values: 4x20}
      - {series: 'upswell_max_pods{job="upswell/upswell", namespace="a", name="full"}', values: 4x20}
      - {series: 'upswell_min_pods{job="upswell/upswell", namespace="a", name="fixed"}', values: 4x20}
      - {series: 'upswell_desired_pods{job="upswell/upswell", namespace="a", name="fixed"}', values: 4x20}
      - {series: 'upswell_max_pods{job="upswell/upswell", namespace="a", name="fixed"}', values: 4x20}
      - {series: 'upswell_min_pods{job="upswell/upswell", namespace="a", name="fine"}', values: 1x20}
      - {series: 'upswell_desired_pods{job="upswell/upswell", namespace="a", name="fine"}', values: 3x20}
      - {series: 'upswell_max_pods{job="upswell/upswell", namespace="a", name="fine"}', values: 4x20}
    promql_expr_test:
      - eval_time: 16m
        expr: count by (name) (ALERTS{alertname="UpswellAtMaximum", alertstate="firing"})
        exp_samples: [{labels: '{name="full"}', value: 1}]
  - name: UpswellPodsNotReady
    interval: 1m
    input_series:
      - {series: 'upswell_desired_pods{job="upswell/upswell", namespace="a", name="stuck"}', values: 4x35}
      - {series: 'upswell_ready_pods{job="upswell/upswell", namespace="a", name="stuck"}', values: 2x35}
      - {series: 'upswell_desired_pods{job="upswell/upswell", namespace="a", name="slow"}', values: 4x35}
      - {series: 'upswell_ready_pods{job="upswell/upswell", namespace="a", name="slow"}', values: 2x20 4x14}
    promql_expr_test:
      - eval_time: 32m
        expr: count by (name) (ALERTS{alertname="UpswellPodsNotReady", alertstate="firing"})
        exp_samples: [{labels: '{name="stuck"}', value: 1}]
  - name: UpswellRevisionSetNotReady
    interval: 1m
    input_series:
      - {series: 'upswell_revision_set_ready{job="upswell/upswell", namespace="a", name="stuck"}', values: 1x4 0x40}
      - {series: 'upswell_revision_traffic_percent{job="upswell/upswell", namespace="a", name="stuck", revision="r"}', values: 100x45}
      - {series: 'upswell_revision_rejected{job="upswell/upswell", namespace="a", name="stuck", revision="r"}', values: 0x45}
      - {series: 'upswell_revision_set_ready{job="upswell/upswell", namespace="a", name="rejected"}', values: 1x4 0x40}
      - {series: 'upswell_revision_traffic_percent{job="upswell/upswell", namespace="a", name="rejected", revision="r"}', values: 0x4 5 0x39}
      - {series: 'upswell_revision_rejected{job="upswell/upswell", namespace="a", name="rejected", revision="r"}', values: 0x5 1x39}
      - {series: 'upswell_revision_set_ready{job="upswell/upswell", namespace="a", name="moving"}', values: 1x4 0x40}
      - {series: 'upswell_revision_traffic_percent{job="upswell/upswell", namespace="a", name="moving", revision="r"}', values: 0x14 25x14 50x15}
      - {series: 'upswell_revision_set_ready{job="upswell/upswell", namespace="a", name="new"}', values: _x20 0x25}
      - {series: 'upswell_revision_set_ready{job="upswell/upswell", namespace="a", name="fine"}', values: 1x45}
    promql_expr_test:
      - eval_time: 8m
        expr: count by (name) (ALERTS{alertname="UpswellRevisionSetNotReady", alertstate="firing"})
        exp_samples: [{labels: '{name="rejected"}', value: 1}]
      - eval_time: 40m
        expr: count by (name) (ALERTS{alertname="UpswellRevisionSetNotReady", alertstate="firing"})
        exp_samples: [{labels: '{name="rejected"}', value: 1}, {labels: '{name="stuck"}', value: 1}]
  - name: UpswellPoolNotReady
    interval: 1m
    input_series:
      - {series: 'upswell_pool_ready{job="upswell/upswell", pool="overlapping"}', values: 0x14}
      - {series: 'upswell_pool_ready{job="upswell/upswell", pool="briefly"}', values: 1x7 0x6}
      - {series: 'upswell_pool_ready{job="upswell/upswell", pool="fine"}', values: 1x14}
    promql_expr_test:
      - eval_time: 12m
        expr: count by (pool) (ALERTS{alertname="UpswellPoolNotReady", alertstate="firing"})
        exp_samples: [{labels: '{pool="overlapping"}', value: 1}]
  - name: UpswellActivatorUnlinked
    interval: 1m
    input_series:
      - {series: 'upswell_activator_linked{job="upswell/upswell/activator", pod="cut-off"}', values: 0x9}
      - {series: 'upswell_activator_linked{job="upswell/upswell/activator", pod="new"}', values: 1x4 0x4}
    promql_expr_test:
      - eval_time: 6m
        expr: count by (pod) (ALERTS{alertname="UpswellActivatorUnlinked", alertstate="firing"})
        exp_samples: [{labels: '{pod="cut-off"}', value: 1}]
  - name: UpswellRequestsTurnedAway
    interval: 1m
    input_series:
      - {series: 'upswell_activator_unrelayed_total{job="upswell/upswell/activator", reason="queue_full"}', values: 0+1x9}
      - {series: 'upswell_activator_unrelayed_total{job="upswell/upswell/activator", reason="client_left"}', values: 0+1x9}
    promql_expr_test:
      - eval_time: 6m
        expr: count by (reason) (ALERTS{alertname="UpswellRequestsTurnedAway", alertstate="firing"})
        exp_samples: [{labels: '{reason="queue_full"}', value: 1}]
