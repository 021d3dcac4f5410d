# A Prometheus rule file. The chart puts its release's own job in place of "upswell/upswell".
groups:
  - name: upswell
    rules:
      - alert: UpswellNoLeader
        expr: absent(upswell_leader{job="upswell/upswell"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Upswell replica is leading, so nothing is being scaled.
          description: Workloads keep their replicas. Read the log of the operator's pods, and check that they are scraped.

      - alert: UpswellShardsUnowned
        expr: sum by (job) (upswell_owned_shards{job="upswell/upswell"}) < min by (job) (upswell_shards)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Some of Upswell's shards have no replica, so their autoscalers are not being scaled.
          description: Those workloads keep their replicas. Read the log of the operator's pods, and check that all are scraped.

      - alert: UpswellShardsRefused
        expr: max by (job, pod) (upswell_shards_refused{job="upswell/upswell"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} was started with another number of shards than the other replicas, and does no work."
          description: A change of `shards` takes effect when the last old pod has stopped. Finish or undo the rollout.

      - alert: UpswellNeedsReplica
        # A replica can use one core, and must have room for its part of another's work.
        expr: max by (job, pod) (rate(process_cpu_seconds_total{job="upswell/upswell"}[5m])) > 0.7
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} is close to the one core that it can use."
          description: Raise the chart's `replicas`. The dashboard shows whether the others are as busy.

      - alert: UpswellWatchStale
        expr: max by (job, pod, resource) (upswell_watch_age_seconds{job="upswell/upswell"}) > 180
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} has lost sight of {{ $labels.resource }}."
          description: Its view of the cluster is out of date. Check its log, its rights and the API server.

      - alert: UpswellApiErrors
        # 404 and 409 are ordinary answers: a missing target, or a write that lost a race.
        expr: sum by (job, code) (rate(upswell_api_errors_total{job="upswell/upswell", code!~"404|409"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Upswell's calls to the API server fail with {{ $labels.code }}."
          description: The operator's log names the calls. 403 means a missing right, and 429 that it is being throttled.

      - alert: UpswellDecisionErrors
        expr: sum by (job) (rate(upswell_decision_errors_total{job="upswell/upswell"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Some of Upswell's decisions end in an error.
          description: The autoscalers concerned keep their counts. The operator's log names them.

      - alert: UpswellDecisionsLate
        expr: >-
          histogram_quantile(0.99, sum by (job, le) (rate(upswell_decision_delay_seconds_bucket{job="upswell/upswell"}[5m])))
          > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Upswell's decisions start more than a second late.
          description: Give each replica of the operator a whole core, or raise the chart's `replicas`.

      - alert: UpswellAutoscalerNotReady
        expr: max by (job, namespace, name) (upswell_autoscaler_ready{job="upswell/upswell"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The autoscaler {{ $labels.namespace }}/{{ $labels.name }} is not working."
          description: "`kubectl -n {{ $labels.namespace }} describe upa {{ $labels.name }}` gives the cause."

      - alert: UpswellMetricUnavailable
        expr: >-
          max by (job, namespace, name, metric) (upswell_metric_available{job="upswell/upswell"}) == 0
          and on (job, namespace, name) upswell_ready_pods > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} cannot read {{ $labels.metric }}."
          description: The workload cannot shrink until it can. The MetricsAvailable condition gives the cause.

      - alert: UpswellAtMaximum
        expr: >-
          max by (job, namespace, name) (
            upswell_desired_pods{job="upswell/upswell"} >= upswell_max_pods and upswell_max_pods > upswell_min_pods
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} has been at maxReplicas for 15 minutes."
          description: More load will queue. Raise maxReplicas if there is room.

      - alert: UpswellPodsNotReady
        # Model servers take minutes to start, so the wait is long.
        expr: max by (job, namespace, name) (upswell_desired_pods{job="upswell/upswell"} - upswell_ready_pods) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} has had fewer ready pods than it asked for, for 30 minutes."
          description: Look for pods that are pending or crashing, and for a full quota.

      - alert: UpswellRevisionSetNotReady
        # A rejection needs no wait, so the 30 minutes are in the query. A slow move that still makes steps is no fault.
        expr: >-
          max by (job, namespace, name) (upswell_revision_set_ready{job="upswell/upswell"}) == 0
          and on (job, namespace, name) (
            upswell_revision_rejected == 1
            or upswell_revision_set_ready offset 30m
            unless on (job, namespace, name) (
              max_over_time(upswell_revision_set_ready[30m]) == 1 or changes(upswell_revision_traffic_percent[30m]) > 0
            )
          )
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The RevisionSet {{ $labels.namespace }}/{{ $labels.name }} has a rejected revision, or is stuck."
          description: "`kubectl -n {{ $labels.namespace }} describe urs {{ $labels.name }}` gives the cause."

      - alert: UpswellPoolNotReady
        expr: max by (job, pool) (upswell_pool_ready{job="upswell/upswell"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The CapacityPool {{ $labels.pool }} is not being shared."
          description: "No member yields to one that waits. `kubectl describe ucp {{ $labels.pool }}` gives the cause."

      - alert: UpswellActivatorUnlinked
        expr: max by (job, pod) (upswell_activator_linked{job="upswell/upswell/activator"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} cannot reach every replica of the operator."
          description: The requests that it holds for that replica's Services wake nothing. Its log gives the cause.

      - alert: UpswellRequestsTurnedAway
        expr: >-
          sum by (job, namespace, name, reason) (
            rate(upswell_activator_unrelayed_total{job="upswell/upswell/activator", reason=~"hold_timeout|queue_full|too_many_connections|out_of_memory"}[5m])
          ) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.namespace }}/{{ $labels.name }} are turned away: {{ $labels.reason }}."
          description: The PodAutoscaler's status.activation.message says why no pod takes them.
