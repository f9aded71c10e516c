"""The sampler's operators over a row, in place of those of torch's that vary on CUDA.

Torch's softmax starts each thread's sum according to the row's alignment in memory. Its `sum`
shapes its blocks of threads by the number of results. Its `topk` lists tied values in no fixed
order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_worker.torch_engine.kernels.cuda.cutoff_kernels import find_cutoffs
from engine_worker.torch_engine.sampling.reductions import PLAIN_REDUCTIONS


def softmax(logits: Tensor) -> Tensor:
    return _normalised(logits, log=False)


def log_softmax(logits: Tensor) -> Tensor:
    return _normalised(logits, log=True)


def sum_groups(groups: Tensor) -> Tensor:
    """The size of a group must be a power of two."""
    sums = groups.new_empty(groups.shape[:-1])
    sum_each_group[(sums.numel(),)](groups.contiguous(), sums, SIZE=groups.shape[-1], num_warps=1)
    return sums


def likeliest(logprobs: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
    """Of tokens that tie, the lowest comes first."""
    vocab_size = logprobs.shape[1]
    most = min(max(counts), vocab_size)
    if most == 0:
        return logprobs.topk(0)
    # No logprob is above zero, and a float's magnitude is in the order of its bit pattern. With
    # the token in the low bits, no two keys tie.
    keys = logprobs.abs().view(torch.int32).long()
    keys <<= 32
    keys |= torch.arange(vocab_size, device=logprobs.device)
    tokens = keys.topk(most, largest=False).indices
    return logprobs.gather(1, tokens), tokens


FIXED_ORDER_REDUCTIONS = PLAIN_REDUCTIONS._replace(
    softmax=softmax,
    log_softmax=log_softmax,
    sum_groups=sum_groups,
    likeliest=likeliest,
    find_cutoffs=find_cutoffs,
)


def _normalised(logits: Tensor, *, log: bool) -> Tensor:
    rows, vocab_size = logits.shape
    out = logits.new_empty(logits.shape)
    span = min(8192, triton.next_power_of_2(vocab_size))
    normalise[(rows,)](
        logits.contiguous(), out, VOCAB_SIZE=vocab_size, SPAN=span, LOG=log, num_warps=16
    )
    return out


@triton.jit
def normalise(
    logits: tl.tensor,  # [rows, VOCAB_SIZE]
    out: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    SPAN: tl.constexpr,  # tokens per load
    LOG: tl.constexpr,
) -> None:
    """Each program takes the softmax of one row."""
    row_start = tl.program_id(0).to(tl.int64) * VOCAB_SIZE
    row = logits + row_start

    largest = tl.full([SPAN], float("-inf"), tl.float32)
    for start in range(0, VOCAB_SIZE, SPAN):
        largest = tl.maximum(largest, _load_logits(row, start, VOCAB_SIZE, SPAN))
    best = tl.max(largest, 0)

    masses = tl.zeros([SPAN], tl.float32)
    for start in range(0, VOCAB_SIZE, SPAN):
        masses += tl.exp(_load_logits(row, start, VOCAB_SIZE, SPAN) - best)
    mass = tl.sum(masses, 0)

    for start in range(0, VOCAB_SIZE, SPAN):
        shifted = _load_logits(row, start, VOCAB_SIZE, SPAN) - best
        results = shifted - tl.log(mass) if LOG else tl.exp(shifted) / mass
        tokens = start + tl.arange(0, SPAN)
        tl.store(out + row_start + tokens, results, tokens < VOCAB_SIZE)


@triton.jit
def _load_logits(
    row: tl.tensor, start: tl.tensor, VOCAB_SIZE: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    tokens = start + tl.arange(0, SPAN)
    return tl.load(row + tokens, tokens < VOCAB_SIZE, other=float("-inf"))


@triton.jit
def sum_each_group(groups: tl.tensor, sums: tl.tensor, SIZE: tl.constexpr) -> None:
    group = tl.program_id(0).to(tl.int64)
    tl.store(sums + group, tl.sum(tl.load(groups + group * SIZE + tl.arange(0, SIZE)), 0))
