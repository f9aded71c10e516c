"""Receiving the bucket format, which tidegate/transfer/buckets.py describes."""

import itertools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import orjson
import torch
from pydantic import TypeAdapter
from torch import Tensor

from engine_worker.checkpoints.tensor import TensorInfo, WeightsError
from engine_worker.updates.receiver.destination import Destination, wait_for_copies
from engine_worker.updates.receiver.messages import ReceivePart, Reply
from engine_worker.updates.receiver.parent import Parent
from tidegate.transfer import buckets, group
from tidegate.transfer.buckets import Contents, Invitation, Piece, Route
from tidegate.transfer.handles import FileHandle
from tidegate.transfer.memory import gpu_id, open_memory, read_mark

_CONTENTS = TypeAdapter(Contents)


class BucketReceiver:
    def __init__(self, parent: Parent, store: Any) -> None:
        self._parent = parent
        self._store = store
        self._group: Any = None
        self._unfinished: dict[str, Destination] = {}
        self._arrived: queue.SimpleQueue[Contents | Exception] = queue.SimpleQueue()
        self._numbers = itertools.count()
        self._checking_thread = ThreadPoolExecutor(
            1, initializer=torch.set_num_threads, initargs=(1,)
        )

        invitation = TypeAdapter(Invitation).validate_json(store.get(buckets.INVITATION_KEY))
        memory = None
        answer = buckets.describe_device(parent.device)
        try:
            memory = _open_trainers_memory(invitation, parent.device)
            answer = replace(answer, shares_memory=memory is not None)
        except (OSError, RuntimeError) as error:
            answer = replace(answer, sharing_error=str(error))
        store.set(buckets.answer_key(parent.setup.rank), orjson.dumps(answer))
        route = TypeAdapter(Route).validate_json(store.get(buckets.ROUTE_KEY))
        if memory is None:
            device = parent.device if route.backend == "nccl" else torch.device("cpu")
            size = buckets.BUCKETS * invitation.bucket_size
            memory = torch.empty(size, dtype=torch.uint8, device=device)
            self._join(route, device)
        self._buckets = torch.split(memory, invitation.bucket_size)
        threading.Thread(target=self._receive_buckets, daemon=True).start()

    def receive(self, part: ReceivePart) -> None:
        for number in self._numbers:
            contents = self._arrived.get()
            if isinstance(contents, Exception):
                raise contents
            self._borrow_for(contents.pieces, part)
            self._stage(self._bucket(number), contents)
            self._store.add(buckets.staged_key(number), 1)
            if contents.last:
                break

    def _join(self, route: Route, device: torch.device) -> None:
        setup = self._parent.setup
        rank = route.ranks.index(setup.rank) + 1
        address = group.address_towards(setup.host, setup.port)
        store = group.connect(setup.host, setup.port)
        self._group = group.join(store, rank, len(route.ranks) + 1, route.backend, address)
        group.broadcast(self._group, torch.empty(1, dtype=torch.uint8, device=device))  # a trial

    def _bucket(self, number: int) -> Tensor:
        return self._buckets[number % buckets.BUCKETS]

    def _receive_buckets(self) -> None:
        """On a thread, so that one bucket arrives while the other is staged.

        The trainer describes a bucket only after we have staged the last one that used its memory.
        """
        setup = self._parent.setup
        try:
            store = group.connect(setup.host, setup.port)
            for number in itertools.count():
                contents = _CONTENTS.validate_json(store.get(buckets.contents_key(number)))
                if self._group is not None:
                    group.broadcast(self._group, self._bucket(number)[: contents.size])
                self._arrived.put(contents)
        except Exception as error:
            self._arrived.put(error)

    def _stage(self, bucket: Tensor, contents: Contents) -> None:
        """The checks run beside the copying. One that fails rolls back whatever was copied."""
        checking = self._checking_thread.submit(self._check, bucket, contents)
        for piece in contents.pieces:
            self._unfinished[piece.name].append(piece.within(bucket))
        wait_for_copies(self._parent.device)
        checking.result()
        full = [name for name, each in self._unfinished.items() if each.is_full]
        self._parent.tell(Reply(filled=tuple(self._unfinished.pop(name).filled() for name in full)))

    def _check(self, bucket: Tensor, contents: Contents) -> None:
        pieces = contents.pieces
        extremes = []
        sums = []
        for piece in pieces:
            sums.append(buckets.checksum(bucket, piece))
            extremes.append(self._unfinished[piece.name].measure(piece.within(bucket)))
        # Each wait for a GPU that is shared with the steps costs a time slice, so there are few.
        ranges = torch.stack(extremes).tolist()
        checksums = torch.stack(sums).tolist()

        for piece, sent, found in zip(pieces, contents.checksums, checksums, strict=True):
            if sent != found:
                raise WeightsError(f"tensor {piece.name} was damaged on its way")
            self._unfinished[piece.name].add_to_digest(piece.within(bucket), found)
        for piece, (low, high) in zip(pieces, ranges, strict=True):
            self._unfinished[piece.name].check(low, high)

    def _borrow_for(self, pieces: tuple[Piece, ...], part: ReceivePart) -> None:
        """Only a bucket's first piece can go on with a tensor that has begun."""
        new = pieces[1:] if pieces[0].name in self._unfinished else pieces
        tensors = [TensorInfo(piece.name, piece.dtype, piece.shape) for piece in new]
        lent = self._parent.borrow(tensors, hashed=part.compared)
        self._unfinished |= {each.tensor.name: each for each in lent}


def _open_trainers_memory(invitation: Invitation, device: torch.device) -> Tensor | None:
    """None unless the buckets prove to be within this process's reach."""
    handle = invitation.memory
    if isinstance(handle, FileHandle):
        is_near = handle.is_memory_file()
    else:
        is_near = handle is not None and handle.gpu == gpu_id(device)
    if not handle or not is_near:
        return None
    memory = open_memory(handle, device)
    return memory if read_mark(memory) == invitation.mark else None
