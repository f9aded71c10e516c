"""A torch worker whose steps raise for some seeds. Run as a module in place of the worker's."""

from engine_worker import main
from engine_worker.scheduling.pools import Pools
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.kernels.cpu.step import CompiledStepExecutor
from engine_worker.torch_engine.sampling.sampler import PendingResults, Sampler
from tests.support.raising_worker import Panic

# The seed for which each stage raises. With LATE added, it does so only after a few tokens.
SEEDS = {"start": 1, "publish": 2, "advance": 3, "pack": 4, "forward": 5, "sample": 6, "collect": 7}
LATE = 100
FAILS_IN_COMPANY = 200
BREAKS_THE_ENGINE = 201

_is_broken = False


def _check_chunks(stage, chunks):
    global _is_broken
    seeds = {chunk.sampling.seed for chunk in chunks}
    late_seeds = {
        chunk.sampling.seed - LATE for chunk in chunks if chunk.end > chunk.prompt_len + 2
    }
    _is_broken |= BREAKS_THE_ENGINE in seeds
    if _is_broken or (FAILS_IN_COMPANY in seeds and len(seeds) > 1):
        raise RuntimeError("the device has failed")
    if SEEDS[stage] in seeds | late_seeds:
        raise Panic(stage) if stage == "sample" else MemoryError(stage)


def _check_sequence(stage, sequence):
    if sequence.sampling.seed == SEEDS[stage]:
        raise KeyError(stage)


def _before(owner, name, check):
    method = getattr(owner, name)

    def check_then_call(*arguments):
        check(*arguments)
        return method(*arguments)

    setattr(owner, name, check_then_call)


if __name__ == "__main__":
    _before(Pools, "lend", lambda _, sequence: _check_sequence("start", sequence))
    _before(Scheduler, "_publish", lambda _, sequence, __: _check_sequence("publish", sequence))
    _before(Scheduler, "add_result", lambda _, sequence, __: _check_sequence("advance", sequence))
    _before(Batch, "of", lambda chunks, *_: _check_chunks("pack", chunks))
    _before(CompiledStepExecutor, "run", lambda _, batch: _check_chunks("forward", batch.chunks))
    _before(Sampler, "launch", lambda _, __, chunks: _check_chunks("sample", chunks))
    _before(PendingResults, "collect", lambda step: _check_chunks("collect", step.chunks))
    main.main()
