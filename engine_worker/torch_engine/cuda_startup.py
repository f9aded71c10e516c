"""Start-up on CUDA: take each fast path that proves right, and give the pool the spare memory.

Torch's builds for the CPU come without Triton, so the modules that need it are imported late.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.engines.interface import EngineOptions, StartupError
from engine_worker.scheduling.pools import Pools
from engine_worker.scheduling.step import Chunk, blocks_for
from engine_worker.torch_engine.adapters.slots import Slots
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.budget import (
    device_budget,
    device_spare_memory,
    less_gathered_copies,
)
from engine_worker.torch_engine.deterministic.check import check_same_bits
from engine_worker.torch_engine.families.choice import check_model, reserve_image_memory
from engine_worker.torch_engine.families.llama import Llama
from engine_worker.torch_engine.families.model import Executor, Model
from engine_worker.torch_engine.kernels.operators import PLAIN_ROW_KERNELS, RowKernels
from engine_worker.torch_engine.kernels.plain import PlainExecutor
from engine_worker.torch_engine.parameters.arena import reserve_arena
from engine_worker.torch_engine.parameters.fixed import FixedParameters
from engine_worker.torch_engine.pool import Pool, overlapping_pool
from engine_worker.torch_engine.sampling.reductions import PLAIN_REDUCTIONS, Reductions
from engine_worker.torch_engine.sampling.sampler import Sampler
from tidegate.protocol.sampling import Sampling

_WITHOUT_GRAPHS = "decoding without CUDA graphs"
_SHARE_FOR_COPIES_OF_EXPERTS = 1 / 64  # of the GPU's memory


class ExecutionPath(NamedTuple):
    """The operators for the model and the sampler. It is named for those of attention."""

    name: str
    make_executor: Callable[[Model, Pool], Executor]
    reductions: Reductions

    @property
    def has_plain_attention(self) -> bool:
        return self.name == "plain"


PLAIN = ExecutionPath("plain", PlainExecutor, PLAIN_REDUCTIONS)


class _GraphPlan(NamedTuple):
    most_rows: int
    extra_bytes: int = 0  # beyond what the pool's budget leaves for any graphs


_NO_GRAPHS = _GraphPlan(most_rows=0)


class CudaSetup(NamedTuple):
    """What start-up has chosen."""

    make_executor: Callable[[Pool], tuple[str, Executor]]  # with its path's name
    sampler: Sampler
    budget: int  # the bytes for the pool


def start_on_cuda(
    model: Model,
    parameters: FixedParameters,
    options: EngineOptions,
    batched_tokens: int,
    fallbacks: Fallbacks,
    slots: Slots | None = None,
) -> CudaSetup:
    find_path = deterministic_path if options.deterministic else choose_path
    path = find_path(model, fallbacks)
    check_model(model, functools.partial(path.make_executor, model))
    graphs = _NO_GRAPHS if path.has_plain_attention else _plan_graphs(model, options, fallbacks)
    sampler = Sampler(
        compute_logits=model.logits,
        vocab_size=model.vocab_size,
        mode=options.logprobs_mode,
        reductions=path.reductions,
    )
    if options.deterministic:
        check_same_bits(model, functools.partial(path.make_executor, model), sampler)

    torch.cuda.empty_cache()
    run_steps = functools.partial(
        _run_largest_steps, model, path, sampler, options, batched_tokens, slots
    )
    try:
        run_steps()
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"the GPU has no memory for a step of {batched_tokens} tokens; "
            "lower --max-num-batched-tokens or --max-num-seqs"
        ) from error
    spare_memory = functools.partial(device_spare_memory, model, options)
    reserve_image_memory(model, options.max_model_len, run_steps, spare_memory)
    parameters.arena = reserve_arena(
        parameters.size, model.device, options.staging, spare_memory(), fallbacks
    )
    graph_options = replace(options, max_num_seqs=graphs.most_rows)
    make_executor = functools.partial(
        _executor, model, path, graphs.most_rows > 0, graph_options, fallbacks, slots=slots
    )
    return CudaSetup(make_executor, sampler, _pool_budget(model, options, path, graphs))


def _executor(
    model: Model,
    path: ExecutionPath,
    wants_graphs: bool,
    options: EngineOptions,
    fallbacks: Fallbacks,
    pool: Pool,
    slots: Slots | None = None,
) -> tuple[str, Executor]:
    """With its path's name. Graphs hold addresses, so each new pool gets new, checked ones."""
    if wants_graphs:
        eager = path.make_executor(model, pool)
        graph_executor = _capture_graphs(model, eager, slots, options, fallbacks)
        if graph_executor is not None:
            return "graphs", graph_executor
    return path.name, path.make_executor(model, pool)


def choose_path(model: Model, fallbacks: Fallbacks) -> ExecutionPath:
    """Each Triton kernel that fails gives way to torch's operators, and the others stay."""
    try:
        from engine_worker.torch_engine.kernels.cuda import checks, cutoff_kernels, fused
    except Exception as error:
        fallbacks.take("triton", "using no Triton kernel", repr(error))
        return PLAIN

    kernel_checks = checks.kernel_checks(model)
    has_latents = any(layer.is_latent for layer in model.attention)
    if has_latents:
        cause = "the kernel reads keys and values, and the model keeps latents"
        fallbacks.take("attention", "using torch's operators for the attention", cause)
    failed = set()
    if has_latents or not model.attention:
        del kernel_checks["attention"]
        failed.add("attention")
    for name, check in kernel_checks.items():
        try:
            check()
        except Exception as error:  # Triton fails in many ways: no C compiler, an old GPU
            fallbacks.take(name, f"using torch's operators for the {name}", repr(error))
            failed.add(name)

    fast, plain = fused.TRITON_ROW_KERNELS, PLAIN_ROW_KERNELS
    row_kernels = RowKernels(
        project=plain.project if "product" in failed else fast.project,
        add_norm=plain.add_norm if "norm" in failed else fast.add_norm,
        activate=plain.activate if "activation" in failed else fast.activate,
    )
    reductions = PLAIN_REDUCTIONS
    if "cutoffs" not in failed:
        reductions = reductions._replace(find_cutoffs=cutoff_kernels.find_cutoffs)
    executor_class = PlainExecutor if "attention" in failed else fused.FusedExecutor
    return ExecutionPath(
        name="plain" if "attention" in failed else "kernels",
        make_executor=lambda model, pool: executor_class(model, pool, row_kernels),
        reductions=reductions,
    )


def deterministic_path(model: Model, fallbacks: Fallbacks) -> ExecutionPath:
    """Raises StartupError. No other path repeats its bits, so there is none to fall back on."""
    from engine_worker.torch_engine.kernels.fixed_order import checks, executor, reductions

    assert isinstance(model, Llama)
    try:
        checks.check_kernels(model)
    except Exception as error:
        raise StartupError(
            f"--deterministic can't be kept on this GPU. Its Triton kernels failed: {error!r}"
        ) from error
    # Float32 takes no tensor cores, so it is not the tile that limits its speed.
    large_tiles = model.dtype.itemsize == 2
    try:
        if large_tiles:
            checks.check_large_tiles(model)
    except Exception as error:
        fallbacks.take("large_tiles", "multiplying prompts in a decode's tiles", repr(error))
        large_tiles = False
    make_executor = functools.partial(executor.FixedOrderExecutor, large_tiles=large_tiles)
    return ExecutionPath("kernels", make_executor, reductions.FIXED_ORDER_REDUCTIONS)


def _run_largest_steps(
    model: Model,
    path: ExecutionPath,
    sampler: Sampler,
    options: EngineOptions,
    batched_tokens: int,
    slots: Slots | None = None,
) -> None:
    """Run as many rows as a step may have: in the most chunks, and in the longest.

    Torch keeps the memory that this takes, so the pool's budget will leave space for it.
    """
    most_chunks = min(options.max_num_seqs, batched_tokens)
    longest = min(batched_tokens, options.max_model_len)
    shortest = min(math.ceil(batched_tokens / most_chunks), longest)
    steps = [_costly_chunks(most_chunks, start=0, end=shortest)]
    if longest > shortest:
        steps.append(_costly_chunks(batched_tokens // longest, start=0, end=longest))
    if path.has_plain_attention and longest > 1:
        # A chunk that continues a prompt needs a mask.
        steps.append(_costly_chunks(1, start=1, end=longest))
    if model.states and longest > 1:
        # Decodes take copies of their states, all at once.
        steps.append(_costly_chunks(most_chunks, start=1, end=2))

    # Torch would keep this pool's memory too, so all chunks and all layers share theirs.
    pool = overlapping_pool(model, blocks_for(longest), slots=most_chunks)
    executor = path.make_executor(model, pool)
    for chunks in steps:
        rows = sum(chunk.end - chunk.start for chunk in chunks)
        adapters = slots.for_trial(rows) if slots else None
        sampler.results(executor.run(Batch.of(chunks, adapters=adapters)), chunks)


def _costly_chunks(count: int, start: int, end: int) -> list[Chunk]:
    """With the sampling settings that take the most memory."""
    sampling = Sampling(
        max_tokens=1, top_p=0.9, repetition_penalty=1.1, logprobs=20, prompt_logprobs=1
    )
    return [
        Chunk(
            tokens=[0] * end,
            prompt_len=end,
            start=start,
            end=end,
            blocks=list(range(blocks_for(end))),
            sampling=sampling,
            choice=choice,
            samples=True,
            scores_prompt=True,
            slot=choice,
        )
        for choice in range(count)
    ]


def _pool_budget(
    model: Model, options: EngineOptions, path: ExecutionPath, graphs: _GraphPlan
) -> int:
    if options.kv_cache_memory is not None:
        return options.kv_cache_memory
    budget = device_budget(model, options)
    # Graphs that then lack memory are dropped, which is better than a pool with next to none.
    budget -= min(graphs.extra_bytes, budget // 2)
    return less_gathered_copies(model, options, budget) if path.has_plain_attention else budget


def _plan_graphs(model: Model, options: EngineOptions, fallbacks: Fallbacks) -> _GraphPlan:
    from engine_worker.torch_engine.kernels.cuda import graphs

    if model.states:
        fallbacks.take("graphs", _WITHOUT_GRAPHS, "the host picks the slots of recurrent layers")
        return _NO_GRAPHS
    if isinstance(model, Llama) or not graphs.waits_for_the_gpu(model, rows=2):
        return _GraphPlan(options.max_num_seqs)
    from engine_worker.torch_engine.families.from_transformers.model import TransformersModel

    assert isinstance(model, TransformersModel)
    _, gpu_bytes = torch.cuda.mem_get_info(model.device)
    copies = int(gpu_bytes * _SHARE_FOR_COPIES_OF_EXPERTS)
    model.batch_experts_of_few_rows(copies)
    for rows in (16, 8, 4, 2, 1):
        if not graphs.waits_for_the_gpu(model, rows):
            # The graphs keep the copies' memory, and so does the run that precedes their capture.
            return _GraphPlan(min(rows, options.max_num_seqs), extra_bytes=2 * copies)
    fallbacks.take("graphs", _WITHOUT_GRAPHS, "the model's code waits for the GPU")
    return _NO_GRAPHS


def _capture_graphs(
    model: Model, eager: Executor, slots: Slots | None, options: EngineOptions, fallbacks: Fallbacks
) -> Executor | None:
    from engine_worker.torch_engine.kernels.cuda import checks, fused, graphs

    assert isinstance(eager, fused.FusedExecutor)
    spare = Pools(eager.pool.plan).take_spare()
    assert spare
    try:
        executor = graphs.GraphExecutor(
            eager,
            max_num_seqs=options.max_num_seqs,
            max_model_len=options.max_model_len,
            capture=graphs.CudaCapture(),
        )
        checks.check_graphs(model, executor, eager, spare)
        if options.deterministic:
            from engine_worker.torch_engine.kernels.fixed_order.checks import check_graph_bits

            check_graph_bits(model, executor, eager, spare, options.max_num_seqs)
    except (RuntimeError, checks.MismatchError) as error:
        fallbacks.take("graphs", _WITHOUT_GRAPHS, repr(error))
        return None
    fallbacks.clear("graphs")

    if slots:
        try:
            executor.capture_adapters(slots)
            checks.check_adapter_graphs(model, executor, eager, spare, slots)
            fallbacks.clear("adapter_graphs")
        except (RuntimeError, checks.MismatchError) as error:
            executor.forget_adapters()
            fallbacks.take("adapter_graphs", f"{_WITHOUT_GRAPHS} for adapters", repr(error))
    return executor
