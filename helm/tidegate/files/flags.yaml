# What each flag takes: a value, nothing (a switch), or one of a list.
# Under `model` are the gateway's flags that may differ by model.
# Written by `python -m tests.helm.flags`.
gateway:
  admin-key: value
  allowed-media-domains: value
  allowed-origins: value
  api-key: value
  auto-truncate: switch
  body-timeout: value
  drain-delay: value
  drain-timeout: value
  failover-timeout: value
  fleet: value
  generation-config: [auto, vllm]
  handoff-order: [context-first, generation-first]
  host: value
  insecure: switch
  keepalive-interval: value
  keys-file: value
  lease: value
  log-format: [auto, json, text]
  log-level: [debug, info, warning, error]
  max-body-size: value
  max-choices: value
  max-grammar-size: value
  max-image-pixels: value
  max-image-size: value
  max-images: value
  max-json-depth: value
  max-mask-ids: value
  max-moves: value
  max-n: value
  max-output-scores: value
  max-prompt-logprobs: value
  max-prompt-scores: value
  max-routed-experts: value
  max-stop-strings: value
  max-top-logprobs: value
  max-unsent-size: value
  media-fetch-timeout: value
  no-store: switch
  otlp-traces-endpoint: value
  packed-layout: ['0.35', '0.28']
  parse-timeout: value
  pause-as-error: switch
  per-fleet: value
  port: value
  processes: value
  reasoning-parser: [auto, none, deepseek_r1, deepseek_v3, deepseek_v4, deepseek_v41, gemma4, glm45, glm47, inkling, mistral,
    muse_glimmer, nemotron_v3, olmo3, openai_gptoss, qwen3]
  redis: value
  redis-password: value
  return-sampling-mask: switch
  routed-experts-form: [vllm, prime-rl]
  served-model-name: value
  store: value
  store-size: value
  store-ttl: value
  tool-call-parser: [auto, deepseek_v4, deepseek_v41, gemma4, glm45, glm47, hermes, inkling, lfm2, llama3_json, llama4_json,
    mistral, muse_glimmer, olmo3, openai, qwen3_coder, qwen3_json, qwen3_xml]
  unsent-timeout: value
  update-timeout: value
  worker-key: value
model:
  auto-truncate: switch
  failover-timeout: value
  generation-config: [auto, vllm]
  handoff-order: [context-first, generation-first]
  max-moves: value
  packed-layout: ['0.35', '0.28']
  reasoning-parser: [auto, none, deepseek_r1, deepseek_v3, deepseek_v4, deepseek_v41, gemma4, glm45, glm47, inkling, mistral,
    muse_glimmer, nemotron_v3, olmo3, openai_gptoss, qwen3]
  return-sampling-mask: switch
  routed-experts-form: [vllm, prime-rl]
  served-model-name: value
  tool-call-parser: [auto, deepseek_v4, deepseek_v41, gemma4, glm45, glm47, hermes, inkling, lfm2, llama3_json, llama4_json,
    mistral, muse_glimmer, olmo3, openai, qwen3_coder, qwen3_json, qwen3_xml]
  update-timeout: value
worker:
  advertise: value
  deterministic: switch
  device: value
  drain-timeout: value
  dtype: value
  enable-lora: switch
  enable-return-routed-experts: switch
  engine: [torch, simulated, vllm]
  fleet: value
  gpu-memory-utilization: value
  handoff-timeout: value
  host: value
  insecure: switch
  kv-cache-memory: value
  language-model-only: switch
  lease: value
  log-format: [auto, json, text]
  log-level: [debug, info, warning, error]
  logprobs-mode: [raw_logprobs, processed_logprobs]
  lora-modules: value
  max-lora-rank: value
  max-loras: value
  max-model-len: value
  max-num-batched-tokens: value
  max-num-seqs: value
  max-waiting: value
  model-impl: [auto, native, transformers]
  overlap: [auto, 'on', 'off']
  port: value
  redis: value
  redis-password: value
  require-fast-paths: switch
  revision: value
  role: [both, prefill, decode]
  served-model-name: value
  spool-dir: value
  staging: [auto, device, host]
  step-ms: value
  step-timeout: value
  threads: value
  upstream: value
  weights-root: value
  worker-key: value
