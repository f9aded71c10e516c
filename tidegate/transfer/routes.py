"""Choosing how buckets reach the workers that can't read the trainer's memory."""

import logging
from collections.abc import Sequence

import torch

from tidegate.transfer.buckets import Answer, Backend, Route
from tidegate.transfer.memory import gpu_id

log = logging.getLogger("tidegate.trainer")


class NoRoute(Exception):
    """The backend that the trainer asked for can't work."""


def describe_device(device: torch.device) -> Answer:
    has_nccl = device.type == "cuda" and torch.distributed.is_nccl_available()
    version = ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None  # type: ignore[no-untyped-call]
    return Answer(gpu_id(device), version)


def choose_route(trainer: Answer, workers: Sequence[Answer], asked: Backend | None) -> Route:
    """`workers` are in the order of their ranks, which begin at 1."""
    distant = {rank: each for rank, each in enumerate(workers, 1) if not each.shares_memory}
    for error in {each.sharing_error for each in workers} - {None}:
        log.warning("Broadcasting to a worker that can't open this process's memory: %s", error)
    ranks = tuple(distant)
    obstacle = _why_not_nccl(trainer, list(distant.values()))
    if asked == "nccl" and obstacle:
        raise NoRoute(f"NCCL can't be used: {obstacle}")
    if asked:
        return Route(asked, ranks)

    gpus = [member.gpu for member in (trainer, *distant.values())]
    if not distant or None in gpus:
        return Route("gloo", ranks)
    if len(set(gpus)) < len(gpus):
        obstacle = "two processes are on one GPU"
    if obstacle:
        log.warning("Pushing with gloo, which is slower than NCCL, because %s", obstacle)
    return Route("gloo" if obstacle else "nccl", ranks)


def _why_not_nccl(trainer: Answer, workers: Sequence[Answer]) -> str | None:
    for worker in workers:
        if not worker.nccl_version or worker.nccl_version != trainer.nccl_version:
            ours = trainer.nccl_version or "none"
            return f"the trainer's NCCL is {ours} and a worker's is {worker.nccl_version or 'none'}"
    return None
