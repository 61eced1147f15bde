# docs/operations.md has a runbook entry for each alert.
groups:
  - name: tokenyard
    rules:
      - alert: TokenyardDown
        expr: up{job="tokenyard"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Tokenyard's metrics cannot be scraped."

      - alert: TokenyardPoolFailed
        expr: tokenyard_pool_state{state="failed"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The pool {{ $labels.pool }} of {{ $labels.model }} failed to load."

      - alert: TokenyardRequestsFailing
        expr: |
          sum by (namespace, model) (rate(tokenyard_requests_total{outcome="failed"}[5m]))
            / sum by (namespace, model) (rate(tokenyard_requests_total{outcome=~"ok|failed"}[5m]))
            > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} fail."

      - alert: TokenyardReplicasMissing
        expr: |
          sum by (namespace, model, pool) (tokenyard_target_replicas)
            - sum by (namespace, model, pool) (tokenyard_replicas{state="ready"})
            > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The pool {{ $labels.pool }} of {{ $labels.model }} is {{ $value }} short of its replicas."

      - alert: TokenyardOverloaded
        expr: sum by (namespace, model) (rate(tokenyard_refusals_total{reason="overloaded"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue for {{ $labels.model }} keeps turning requests away."

      - alert: TokenyardSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, model, le) (rate(tokenyard_time_to_first_token_seconds_bucket[5m]))
          ) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty waits {{ $value | humanizeDuration }} for the first token of {{ $labels.model }}."

      - alert: TokenyardSlowRouters
        expr: |
          histogram_quantile(0.5,
            sum by (namespace, le) (rate(tokenyard_router_seconds_bucket[5m]))
          ) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The routers spend {{ $value | humanizeDuration }} on the median request."

      - alert: TokenyardKvCacheFull
        expr: avg_over_time(tokenyard_kv_usage_ratio[5m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.model }} on {{ $labels.pool }} is {{ $value | humanizePercentage }} full."

      # A replica that dies or an eviction causes a few faults, and a burst has passed in 10 minutes.
      - alert: TokenyardKvCacheFaults
        expr: sum by (namespace, model, pool, kind) (increase(tokenyard_kv_faults_total[10m])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The prefix cache of {{ $labels.model }} on {{ $labels.pool }} keeps having {{ $labels.kind }} faults."

      - alert: TokenyardFailingOver
        expr: sum by (namespace, model) (increase(tokenyard_failovers_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Answers of {{ $labels.model }} keep losing their replicas."

      - alert: TokenyardBrokenToolCalls
        expr: |
          sum by (namespace, model) (increase(tokenyard_broken_tool_calls_total[30m]))
            > 5 + 0.05 * sum by (namespace, model) (increase(tokenyard_tool_calls_total[30m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Many tool calls of {{ $labels.model }} cannot be read."

      - alert: TokenyardProblem
        expr: tokenyard_problems > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Ray's head does not answer, or the key file cannot be read."
