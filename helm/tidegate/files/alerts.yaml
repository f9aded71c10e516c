# Alerting rules. One that names FLEET or WORKERS is made for each model.
# GATEWAYS stands for the gateways' series, FLEET for those about one model, and WORKERS for that model's workers'.
# Every gateway reports the whole fleet's state, so those series take a max and never a sum.
- alert: TidegateNoGateway
  expr: absent(tidegate_ready{GATEWAYS})
  for: 5m
  labels: {severity: critical}
  annotations: {summary: No gateway answers Prometheus.}

- alert: TidegateNotReady
  expr: max(tidegate_ready{FLEET}) == 0 unless max(tidegate_paused{FLEET}) == 1
  for: 15m
  labels: {severity: critical}
  annotations: {summary: The fleet is unready though not paused. /ready gives the reason.}

- alert: TidegatePausedTooLong
  expr: max(tidegate_paused{FLEET}) == 1
  for: "{{ .Values.monitoring.alerts.longestPause }}"
  labels: {severity: warning}
  annotations: {summary: "The fleet is still paused. /status says who asked. If that trainer is gone, POST /resume to the control Service."}

- alert: TidegateRedisDown
  expr: min(tidegate_redis_up{GATEWAYS}) == 0
  for: 2m
  labels: {severity: warning}
  annotations: {summary: "A gateway can't use Redis. Requests go on, but control calls fail. /status has the cause."}

- alert: TidegateKeysFileBroken
  expr: max(tidegate_keys_file_error{GATEWAYS}) == 1
  for: 1m
  labels: {severity: critical}
  annotations: {summary: "A gateway can't use the keys file, so a key that was removed still works, and no new gateway can start. /status has the cause."}

- alert: TidegateStaleWorkers
  expr: max(tidegate_workers{FLEET,state="stale"}) > max(tidegate_unreachable_workers{FLEET} or vector(0))
  for: 10m
  labels: {severity: warning}
  annotations: {summary: A worker can't get the fleet's weights. /status has its error.}

- alert: TidegateUnreachableWorkers
  expr: max(tidegate_unreachable_workers{FLEET}) > 0
  for: 2m
  labels: {severity: warning}
  annotations: {summary: "No gateway can reach a worker. Check its key and its address; /status has the cause."}

- alert: TidegateEngineFallback
  expr: tidegate_engine_fallback{WORKERS} > 0
  for: 5m
  labels: {severity: warning}
  annotations:
    summary: '{{ "Worker {{ $labels.engine }} is slower, since it runs without {{ $labels.part }}: {{ $labels.cause }}" }}'

- alert: TidegateUpdateRolledBack
  expr: >-
    max(increase(tidegate_update_duration_seconds_count{FLEET,outcome=~"rejected|failed|timed_out"}[15m])) > 0
  labels: {severity: warning}
  annotations: {summary: A weight update was rolled back. /status has the cause.}

- alert: TidegateWorkersLost
  expr: sum(increase(tidegate_failovers_total{FLEET,cause="lost"}[15m])) > 0
  labels: {severity: warning}
  annotations: {summary: A worker was lost with requests on it.}

# A pause answers 503 by design.
- alert: TidegateErrors
  expr: >-
    sum(rate(tidegate_requests_total{FLEET,status=~"5.."}[5m]))
    / sum(rate(tidegate_requests_total{FLEET}[5m])) > 0.05
    unless max(max_over_time(tidegate_paused{FLEET}[5m])) == 1
  for: 10m
  labels: {severity: warning}
  annotations: {summary: Over 5% of requests end in a server error.}

- alert: TidegateQueueBacklog
  expr: >-
    sum(vllm:num_requests_waiting{WORKERS}) > sum(vllm:num_requests_running{WORKERS})
    unless max(tidegate_paused{FLEET}) == 1
  for: 15m
  labels: {severity: warning}
  annotations: {summary: More choices wait than run. The fleet needs more workers.}
