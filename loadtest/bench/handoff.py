"""The CPU time that a decode worker spends on receiving a hand-off.

The worker's own puller and scheduler run in this process. A child process stands in for the prefill
worker, and sends pieces of the same size in the same framing.
"""

import asyncio
import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any, cast

import torch
import uvloop

from engine_worker.backends.stepped.handoff import HandoffPuller
from engine_worker.membership.backend import HandoffCounts
from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import BLOCK_SIZE
from engine_worker.torch_engine.layers import AttentionShape, LayerAttention
from engine_worker.torch_engine.pool import Pool, memory_needs
from loadtest.bench.figures import Figure, medians_in_turns
from tidegate.protocol.sampling import Sampling
from tidegate.runtime.worker_settings import WorkerSettings

_TOKENS = 8192
_PLAN = MemoryPlan(_TOKENS // BLOCK_SIZE + 2)
# Llama 3.1 8B
_LAYER = LayerAttention(AttentionShape(heads=32, kv_heads=8, head_dim=128), scale=1, window=None)
_MODEL: Any = SimpleNamespace(
    attention=(_LAYER,) * 32, states=(), dtype=torch.bfloat16, device=torch.device("cpu")
)
_NEEDS = memory_needs(_MODEL, _TOKENS)
_BYTES = _TOKENS // BLOCK_SIZE * _NEEDS.block_bytes
_PIECE_BYTES = 16 << 20

_Write = Callable[[list[int], memoryview], None]


def measure(rounds: int) -> list[Figure]:
    pool = Pool(_MODEL, _PLAN, allocate=torch.zeros)
    writes: dict[str, _Write] = {
        "received": lambda blocks, data: None,
        "and written to a CPU's pool": lambda blocks, data: pool.write_blocks(blocks, data, None),
    }
    with _prefill_worker() as url:
        rates = medians_in_turns(writes, rounds, lambda write: uvloop.run(_pull(url, write)))
    return [Figure(f"{_TOKENS} tokens of an 8B model", "GB per CPU second", rates)]


async def _pull(url: str, write: _Write) -> float:
    scheduler = Scheduler(_PLAN, _TOKENS + 2, max_num_seqs=1, max_batched_tokens=BLOCK_SIZE)
    prompt = [0] * (_TOKENS + 1)
    sequence = Sequence(("link", 0), prompt, len(prompt), Sampling(max_tokens=1), pull_url=url)
    scheduler.add(sequence)
    scheduler.enqueue(sequence)
    scheduler.schedule()

    engine = SimpleNamespace(
        needs=_NEEDS, block_layout="plain", dtype="bfloat16", read_blocks=bytes, write_blocks=write
    )
    counts = HandoffCounts()
    ended = asyncio.Event()
    with ThreadPoolExecutor(1) as thread:
        settings = WorkerSettings()
        puller = HandoffPuller(scheduler, cast("Any", engine), thread, settings, counts, ended.set)
        began = time.process_time()
        puller.start_due(generation=0)
        await ended.wait()
        seconds = time.process_time() - began
    if counts.received_blocks != _TOKENS // BLOCK_SIZE:
        raise RuntimeError("the hand-off failed")
    return _BYTES / 1e9 / seconds


@contextlib.contextmanager
def _prefill_worker() -> Iterator[str]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_serve, args=(theirs,))
    child.start()
    try:
        yield f"http://127.0.0.1:{ours.recv()}/links/link/blocks/0"
    finally:
        child.kill()
        child.join()


def _serve(parent: Connection) -> None:
    server = HTTPServer(("127.0.0.1", 0), _Blocks)
    parent.send(server.server_port)
    server.serve_forever()


class _Blocks(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        chunk = b"%x\r\n%b\r\n" % (_PIECE_BYTES, b"\1" * _PIECE_BYTES)
        self.wfile.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
        for _ in range(_BYTES // _PIECE_BYTES):
            self.wfile.write(chunk)
        self.wfile.write(b"0\r\n\r\n")
