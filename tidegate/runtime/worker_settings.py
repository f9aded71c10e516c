"""A worker's settings.

`tidegate serve` takes them too and may not import the worker, so they live in the shared package.
"""

from dataclasses import dataclass

from tidegate.runtime.settings import (
    Heading,
    LoraModule,
    ProcessSettings,
    count,
    lora_modules,
    names,
    number,
    seconds,
    setting,
    size,
    switch,
    timeout,
)


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(ProcessSettings):
    _address = Heading("address and keys")
    port: int = setting(0, "port to listen on; 0 takes a free one", number(int, 0, 65535))
    advertise: str | None = setting(
        None, "URL, or just the host, at which gateways reach this worker"
    )

    _fleet = Heading("the fleet")
    role: str = setting(
        "both",
        "a prefill worker only computes prompts, for the others",
        choices=("both", "prefill", "decode"),
    )
    handoff_timeout: float = setting(
        60.0, "seconds that a prefill worker keeps blocks which nobody pulls", timeout
    )

    _model = Heading("the model")
    served_model_name: str | None = setting(
        None,
        "the model's name in the API; of a JSON list, a worker takes the first (default: MODEL)",
        lambda text: names(text)[0] if text else None,
    )
    revision: str | None = setting(None, "branch, tag or commit of a hub model")
    max_model_len: int | None = setting(
        None, "context length in tokens (default: the model's)", number(int, 2)
    )
    language_model_only: bool = setting(
        False, "serve only the text of a multimodal model, and load no vision tower", switch
    )

    _training = Heading("training and updates")
    logprobs_mode: str = setting(
        "raw_logprobs",
        "whether logprobs precede or follow penalties, temperature and top-k/p",
        choices=("raw_logprobs", "processed_logprobs"),
    )
    enable_return_routed_experts: bool = setting(
        False, "record the experts that a mixture routes each token to, for trainers", switch
    )
    staging: str = setting(
        "auto",
        "where new weights wait for their commit; auto is a GPU's own memory if there is room",
        choices=("auto", "device", "host"),
    )
    weights_root: str | None = setting(
        None, "folder outside which no update is read; rules out hub ids"
    )

    _adapters = Heading("adapters")
    enable_lora: bool = setting(False, "serve LoRA adapters beside the model", switch)
    lora_modules: tuple[LoraModule, ...] = setting(
        (), "adapters to load at the start, each from a folder or a hub id", lora_modules
    )
    max_loras: int = setting(8, "adapters in one step; any number may be loaded", count)
    max_lora_rank: int = setting(64, "highest rank of an adapter", count)

    _engine = Heading("the engine")
    engine: str = setting(
        "torch",
        "simulated does no model arithmetic; vllm drives the server at --upstream",
        choices=("torch", "simulated", "vllm"),
    )
    model_impl: str = setting(
        "auto",
        "whose code runs the model; auto is Tidegate's where it has some, and else transformers'",
        choices=("auto", "native", "transformers"),
    )
    device: str = setting("auto", "cpu, cuda or cuda:N; auto is CUDA when there is one")
    dtype: str = setting("auto", "auto is float32 arithmetic on the CPU and bfloat16 on CUDA")
    threads: int | None = setting(
        None, "CPU threads for the model (default: the cores available)", count
    )
    deterministic: bool = setting(
        False,
        "demand the same tokens and logprobs, to the bit, in any batch, as native code gives on "
        "the CPU anyway; on CUDA it takes Triton kernels that have not yet run on a GPU",
        switch,
    )
    overlap: str = setting(
        "auto",
        "launch each step before the last has ended; auto is off for a real model on the CPU",
        choices=("auto", "on", "off"),
    )
    require_fast_paths: bool = setting(
        False,
        "exit if a kernel, CUDA graphs, the overlap or another fast path fails, and don't fall "
        "back on a slower one",
        switch,
    )
    step_timeout: float = setting(
        120.0, "seconds after which one step counts as a stuck engine", timeout
    )
    upstream: str | None = setting(None, "URL of the vLLM server, which no one else may use")
    spool_dir: str | None = setting(
        None, "folder for updates, which vLLM sees at the same path (default: a temporary one)"
    )
    step_ms: float = setting(
        20.0, "milliseconds that a step of the simulated engine takes", seconds
    )

    _capacity = Heading("memory and batches")
    max_num_seqs: int = setting(256, "choices that run at once", count)
    max_num_batched_tokens: int | None = setting(
        None, "tokens per step (default: by device)", count
    )
    max_waiting: int = setting(8192, "choices that may wait in a worker's queue", count)
    kv_cache_memory: int | None = setting(
        None, "size of the KV pool, such as 4GiB (default: by device)", size
    )
    gpu_memory_utilization: float = setting(
        0.9, "share of the GPU's memory to fill", number(float, 0.01, 1)
    )
