"""Runs a kernel on torch's threads, which share out its jobs.

A kernel is a series of stages, and a stage a number of independent jobs. Each thread runs the whole
kernel. In each stage it does its own share of the jobs, and then whatever the others haven't begun.
A stage ends when its jobs are done, not when every thread has arrived. So a thread that has lost
its core, as to a weight update, holds the others up only if it was in the middle of a job.
"""

import ctypes
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model

from engine_worker.torch_engine.compiled.compiling import (
    IS_X86,
    Integers,
    compile_for_c,
    compiled,
    numba_type,
    packed,
)
from engine_worker.torch_engine.compiled.vectors import call_llvm, instruction

_NO_JOB = -1
_LINE = 8  # each counter has a cache line to itself
_STAGE, _JOBS_TAKEN, _SHARES_DONE = range(3)  # a thread's progress
_SPINS_BEFORE_YIELDING = 1000
_ZERO = array("q", [0])
_POINTER = types.CPointer(types.int64)

# A pool of our own would fight torch's for the cores, since both spin for a while after their work.
_run_on_threads = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_run_on_threads.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
_run_on_threads.restype = None


class Team(NamedTuple):
    size: int
    # Zeros. A line counts the threads that have joined, and each thread has one for its progress.
    # Then each stage has one for the jobs done, and one for those begun of each thread's share.
    counters: Integers


class Thread(NamedTuple):
    team: Team
    number: int


class Kernel:
    def __init__(self, function: Callable[[Any], None], task_class: type) -> None:
        """`function` takes a pointer to a `Team` and a task. This compiles it."""
        argument = types.Tuple([numba_type(Team), numba_type(task_class)])
        self.code = compile_for_c(function, argument)
        self._address: int = self.code.address

    def run(self, task: tuple[Any, ...], stages: int, threads: int) -> None:
        """It may have no more than `stages`."""
        counters = _ZERO * ((stages + 1) * (threads + 1) * _LINE)
        _run_on_threads(self._address, packed([Team(threads, counters), task]), threads, 0)


@instruction(types.int64(_POINTER, types.int64))
def _fetch_and_add(builder: ir.IRBuilder, counter: ir.Value, amount: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", counter, amount, "acq_rel")


@instruction(types.int64(_POINTER))
def _fetch(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    return builder.load_atomic(counter, "acquire", align=8)


@instruction(types.void(types.boolean))
def _wait(builder: ir.IRBuilder, gives_up_core: ir.Value) -> None:
    with builder.if_then(gives_up_core):
        call_llvm(builder, "sched_yield", ir.IntType(32))
    if IS_X86:
        call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())


@compiled
def join(team: Team) -> Thread:
    return Thread(team, _fetch_and_add(team.counters, 1))


def _next_job(thread: Thread, count: int) -> int:
    """_NO_JOB comes once all `count` are done, and begins the next stage."""
    size, counters = thread.team
    progress = counters + (thread.number + 1) * _LINE
    all_done = counters + (progress[_STAGE] + 1) * (size + 1) * _LINE

    while progress[_SHARES_DONE] < size:
        owner = (thread.number + progress[_SHARES_DONE]) % size
        job: int = count * owner // size + _fetch_and_add(all_done + (owner + 1) * _LINE, 1)
        if job < count * (owner + 1) // size:
            progress[_JOBS_TAKEN] += 1
            return job
        progress[_SHARES_DONE] += 1

    _fetch_and_add(all_done, progress[_JOBS_TAKEN])
    spins = 0
    while _fetch(all_done) < count:
        spins += 1
        _wait(spins > _SPINS_BEFORE_YIELDING)  # the awaited thread may be waiting for this core
    progress[_STAGE] += 1
    progress[_JOBS_TAKEN] = 0
    progress[_SHARES_DONE] = 0
    return _NO_JOB


class _JobsType(types.SimpleIteratorType):
    pass


_JOBS = _JobsType("jobs", types.int64)
_NEXT_JOB = types.int64(numba_type(Thread), types.int64)


@register_model(_JobsType)
class _JobsModel(models.StructModel):
    def __init__(self, manager: Any, jobs_type: _JobsType) -> None:
        super().__init__(
            manager, jobs_type, [("thread", numba_type(Thread)), ("count", types.int64)]
        )


@intrinsic
def jobs(typing_context: Any, thread: Any, count: Any) -> Any:
    """`for job in jobs(thread, count)` is one stage. Every thread must run the loop to its end."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return cgutils.make_anonymous_struct(builder, values)

    return _JOBS(*_NEXT_JOB.args), write


@lower_builtin("iternext", _JobsType)
@iternext_impl(RefType.UNTRACKED)
def _advance(context: Any, builder: ir.IRBuilder, signature: Any, values: Any, result: Any) -> None:
    arguments = cgutils.unpack_tuple(builder, values[0])
    job = context.compile_internal(builder, _next_job, _NEXT_JOB, arguments)
    result.set_valid(builder.icmp_signed("!=", job, job.type(_NO_JOB)))
    result.yield_(job)
