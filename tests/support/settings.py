"""Settings that tests in several folders start their processes with."""

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# A worker's flags: the torch engine, and the same with the logprobs that trainers need.
TORCH = {"engine": "torch", "device": "cpu", "kv_cache_memory": "64MiB"}
FOR_TRAINERS = TORCH | {"logprobs_mode": "processed_logprobs"}
