# The panels of a model's dashboard, each with its queries by legend.
# GATEWAYS stands for the gateways' series, FLEET for those about one model, and WORKERS for that model's workers'.
# Every gateway reports the whole fleet's state, so those series take a max and never a sum.
- title: Readiness
  queries:
    ready: max(tidegate_ready{FLEET})
    "{{reason}}": max by (reason) (tidegate_unready{FLEET}) > 0
    Redis unreachable: 1 - min(tidegate_redis_up{GATEWAYS})
- title: Workers
  queries:
    "{{state}}": max by (state) (tidegate_workers{FLEET})
- title: Weight version
  queries:
    "{{version}}": max by (version) (tidegate_weight_version_info{FLEET})

- title: Requests by status (499 is a client that left)
  unit: reqps
  queries:
    "{{status}}": sum by (status) (rate(tidegate_requests_total{FLEET}[$__rate_interval]))
- title: Tokens per second
  queries:
    prompt: sum(rate(vllm:prompt_tokens_total{WORKERS}[$__rate_interval]))
    generated: sum(rate(vllm:generation_tokens_total{WORKERS}[$__rate_interval]))
- title: Choices
  queries:
    running: sum(vllm:num_requests_running{WORKERS})
    waiting: sum(vllm:num_requests_waiting{WORKERS})

- title: Time to first token
  unit: s
  queries:
    p50: histogram_quantile(0.5, sum by (le) (rate(vllm:time_to_first_token_seconds_bucket{WORKERS}[$__rate_interval])))
    p99: histogram_quantile(0.99, sum by (le) (rate(vllm:time_to_first_token_seconds_bucket{WORKERS}[$__rate_interval])))
- title: Time between tokens
  unit: s
  queries:
    p50: histogram_quantile(0.5, sum by (le) (rate(vllm:inter_token_latency_seconds_bucket{WORKERS}[$__rate_interval])))
    p99: histogram_quantile(0.99, sum by (le) (rate(vllm:inter_token_latency_seconds_bucket{WORKERS}[$__rate_interval])))
- title: Time per choice
  unit: s
  queries:
    p50: histogram_quantile(0.5, sum by (le) (rate(vllm:e2e_request_latency_seconds_bucket{WORKERS}[$__rate_interval])))
    p99: histogram_quantile(0.99, sum by (le) (rate(vllm:e2e_request_latency_seconds_bucket{WORKERS}[$__rate_interval])))

- title: Time in the queue
  unit: s
  queries:
    p50: histogram_quantile(0.5, sum by (le) (rate(vllm:request_queue_time_seconds_bucket{WORKERS}[$__rate_interval])))
    p99: histogram_quantile(0.99, sum by (le) (rate(vllm:request_queue_time_seconds_bucket{WORKERS}[$__rate_interval])))
- title: Time in prefill and decoding (p99)
  unit: s
  queries:
    prefill: histogram_quantile(0.99, sum by (le) (rate(vllm:request_prefill_time_seconds_bucket{WORKERS}[$__rate_interval])))
    decoding: histogram_quantile(0.99, sum by (le) (rate(vllm:request_decode_time_seconds_bucket{WORKERS}[$__rate_interval])))
- title: Tokens per second by caller
  queries:
    "{{caller}} {{kind}}": sum by (caller, kind) (rate(tidegate_caller_tokens_total{FLEET}[$__rate_interval]))

- title: KV blocks held
  unit: percentunit
  queries:
    "{{engine}}": max by (engine) (vllm:kv_cache_usage_perc{WORKERS})
- title: Prompt tokens found cached
  unit: percentunit
  queries:
    hits: >-
      sum(rate(vllm:prefix_cache_hits_total{WORKERS}[$__rate_interval]))
      / sum(rate(vllm:prefix_cache_queries_total{WORKERS}[$__rate_interval]))
- title: Aborts by stage
  unit: ops
  queries:
    "{{stage}}": sum by (stage) (rate(tidegate_aborts_total{WORKERS}[$__rate_interval]))

- title: Preemptions and failovers
  unit: ops
  queries:
    preempted: sum(rate(vllm:num_preemptions_total{WORKERS}[$__rate_interval]))
    requeued: sum(rate(tidegate_requeues_total{FLEET}[$__rate_interval]))
    "{{cause}}": sum by (cause) (rate(tidegate_failovers_total{FLEET}[$__rate_interval]))
- title: Updates in the last 15 minutes
  queries:
    "{{outcome}}": max by (outcome) (increase(tidegate_update_duration_seconds_count{FLEET}[15m]))
- title: Mean time of a committed update
  unit: s
  queries:
    mean: >-
      max(increase(tidegate_update_duration_seconds_sum{FLEET,outcome="committed"}[15m]))
      / max(increase(tidegate_update_duration_seconds_count{FLEET,outcome="committed"}[15m]))
